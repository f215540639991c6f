"""Between audio and units, with pretrained models."""
