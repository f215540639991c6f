"""What `preprocess` writes."""
