"""The options of the Conformer."""

from typing import Annotated

import pydantic

from unitjax.core.options import Count, Depth, Rate, options
from unitjax.models.configs.block import BlockConfig


@options
class ModelConfig(BlockConfig):
    encoder_layers: Depth = 6
    """Conformer layers."""
    encoder_embed_dim: Count = 192
    """Width of the model."""
    encoder_ffn_embed_dim: Count = 512
    """Width of a layer's two feed-forward blocks."""
    encoder_attention_heads: Count = 4
    """Attention heads."""
    depthwise_conv_kernel_size: Annotated[Count, pydantic.Field(le=255)] = 5
    """Positions that a layer's convolution spans."""
    repeat: Annotated[Count, pydantic.Field(le=16)] = 3
    """CTC frames for each input position, so that a word can have more phones than letters."""
    dropout: Rate = 0.1
    """Dropout on the embeddings and on each block's output."""
    attention_dropout: Rate = 0.0
    """Dropout on attention, with one mask per head and key."""

    def __post_init__(self) -> None:
        self.check_attention(self.encoder_embed_dim, self.encoder_attention_heads, "encoder")
