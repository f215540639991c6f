"""The options that every task's transformer blocks have."""

from unitjax.core.options import options


@options
class BlockConfig:
    rotary_positions: bool = False
    """Rotate queries and keys by their position, instead of adding position embeddings."""
    qk_norm: bool = False
    """Divide each head's queries and keys by their root mean square, and learn their scale."""
    rms_norm: bool = False
    """Use RMS norm instead of layer norm."""
    gated_feed_forward: bool = False
    """Multiply the feed-forward activation by a second projection; with swish this is SwiGLU."""
    checkpoint_activations: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    def check_attention(self, width: int, heads: int, side: str) -> None:
        """Refuses sizes and kinds of position that the encoder's or decoder's attention cannot take."""
        if width % heads:
            raise ValueError(f"{side}_attention_heads must divide the width, {width}.")
        if self.rotary_positions and width // heads % 2:
            raise ValueError(f"rotary_positions needs heads of even width, and the {side}'s have {width // heads}.")
        ways = ("rotary_positions", f"{side}_learned_pos", "no_token_positional_embeddings")
        if len(chosen := [name for name in ways if getattr(self, name, False)]) > 1:
            raise ValueError(f"{' and '.join(chosen)} exclude each other.")
