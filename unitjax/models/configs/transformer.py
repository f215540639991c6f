"""The options of the encoder-decoder models and of their loss, under fairseq's names."""

from typing import Annotated, Any, Literal, Self, get_args

import pydantic

from unitjax.core.options import Activation, Count, Depth, Natural, Rate, Weight, options
from unitjax.models.configs.block import BlockConfig

Side = Literal["encoder", "decoder"]


@options
class DecoderConfig(BlockConfig):
    decoder_layers: Depth = 6
    """Layers of the decoder."""
    decoder_embed_dim: Count = 512
    """Width of the decoder."""
    decoder_ffn_embed_dim: Count = 2048
    """Width of its feed-forward blocks."""
    decoder_attention_heads: Count = 8
    """Its attention heads."""
    decoder_normalize_before: bool = True
    """Normalise before each of its blocks, and once at the end, instead of after each."""
    decoder_learned_pos: bool = False
    """Learn its position embeddings instead of using sinusoids."""
    activation_fn: Activation = "relu"
    """Activation of the feed-forward blocks."""
    dropout: Rate = 0.1
    """Dropout on the embeddings and on each block's output."""
    attention_dropout: Rate = 0.0
    """Dropout on attention, with one mask per head and key."""
    activation_dropout: Rate = 0.0
    """Dropout inside the feed-forward blocks."""
    share_decoder_input_output_embed: bool = False
    """Use the target embeddings as the output layer."""
    no_token_positional_embeddings: bool = False
    """Add no position embeddings to tokens."""
    layernorm_embedding: bool = False
    """Normalise the embeddings of tokens."""
    no_scale_embedding: bool = False
    """Do not multiply the embeddings by the square root of the width."""
    max_target_positions: Count = 1024
    """The longest target, with its end symbol."""

    def __post_init__(self) -> None:
        self.check_attention(self.decoder_embed_dim, self.decoder_attention_heads, "decoder")


@options
class TransformerConfig(DecoderConfig):
    encoder_layers: Depth = 6
    """Layers of the encoder."""
    encoder_embed_dim: Count = 512
    """Width of the encoder."""
    encoder_ffn_embed_dim: Count = 2048
    """Width of its feed-forward blocks."""
    encoder_attention_heads: Count = 8
    """Its attention heads."""
    encoder_normalize_before: bool = True
    """Normalise before each of its blocks, and once at the end, instead of after each."""
    max_source_positions: Count = 1024
    """The longest source, with its end symbol."""

    def __post_init__(self) -> None:
        DecoderConfig.__post_init__(self)
        self.check_attention(self.encoder_embed_dim, self.encoder_attention_heads, "encoder")

    @classmethod
    def sized(cls, *, layers: int, width: int, hidden: int, heads: int, **others: Any) -> Self:
        """A config with the same sizes in the encoder and the decoder, unless `others` says otherwise."""
        sizes = {"layers": layers, "embed_dim": width, "ffn_embed_dim": hidden, "attention_heads": heads}
        both: dict[str, Any] = {f"{side}_{name}": size for side in get_args(Side) for name, size in sizes.items()}
        return cls(**both | others)


@options
class TextModelConfig(TransformerConfig):
    encoder_learned_pos: bool = False
    """Learn the encoder's position embeddings instead of using sinusoids."""
    share_all_embeddings: bool = False
    """Use one dictionary and one table for the source, the target and the output layer."""

    def __post_init__(self) -> None:
        TransformerConfig.__post_init__(self)
        if self.share_all_embeddings and self.encoder_embed_dim != self.decoder_embed_dim:
            raise ValueError("share_all_embeddings needs encoder_embed_dim and decoder_embed_dim to be equal.")


@options
class SpeechModelConfig(TransformerConfig):
    max_source_positions: Count = 6000
    """The longest source, in frames before subsampling."""
    conv_kernel_sizes: Annotated[tuple[Count, ...], pydantic.Field(min_length=1, max_length=12)] = (5, 5)
    """The subsampler's convolutions; each halves the frame rate."""
    conv_channels: Count = 1024
    """Width between them, before the gate halves it."""
    speaker_embed_dim: Count | None = None
    """Give the decoder the speaker: a learned vector of this width for each name in the speaker set."""

    def __post_init__(self) -> None:
        TransformerConfig.__post_init__(self)
        if self.conv_channels % 2 or not all(size % 2 for size in self.conv_kernel_sizes):
            raise ValueError("conv_channels must be even, and conv_kernel_sizes odd.")

    @property
    def subsampling(self) -> int:
        return 2 ** len(self.conv_kernel_sizes)


@options
class UnitModelConfig(SpeechModelConfig):
    n_frames_per_step: Annotated[Count, pydantic.Field(le=16)] = 1
    """Units that the decoder reads and predicts in one step."""


@options
class LossConfig:
    label_smoothing: Rate = 0.1
    """The probability that the other entries take from the target."""
    ignore_prefix_size: Natural = 0
    """Leave this many of the first steps, such as a language tag, out of the loss."""


@options
class CtcLossConfig(LossConfig):
    ctc_weight: Weight = 0.0
    """The weight of a CTC loss on the encoder's output, whose targets are the decoder's."""
