"""The options of a voice's network."""

from unitjax.core.options import Count, Depth, Positive, Rate, options


@options
class ModelConfig:
    codec: str = "kyutai/mimi"
    """The Mimi whose decoder makes the sound: a Hugging Face name or a folder."""
    layers: Depth = 4
    """Residual convolutions."""
    embed_dim: Count = 256
    """Their width."""
    speaker_dim: Count = 16
    """Width of a speaker's vector. A narrow one has no room for what was said."""
    dropout: Rate = 0.15
    """Dropout on the units' embeddings and on each convolution's output."""
    output_gain: Positive = 1.3
    """Scales the prediction about the mean when speaking, since regression draws it towards the mean."""
