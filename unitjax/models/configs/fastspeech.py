"""The options of the text-to-unit model and of its loss."""

from unitjax.core.options import Count, Depth, Rate, Weight, options
from unitjax.models.configs.block import BlockConfig


@options
class ModelConfig(BlockConfig):
    encoder_layers: Depth = 4
    """Layers over phones."""
    decoder_layers: Depth = 4
    """Layers over frames."""
    encoder_embed_dim: Count = 256
    """Width of the whole model."""
    encoder_attention_heads: Count = 2
    """Attention heads over phones."""
    decoder_attention_heads: Count = 2
    """Attention heads over frames."""
    fft_hidden_dim: Count = 1024
    """Width between a layer's two convolutions."""
    fft_kernel_size: Count = 9
    """Positions that each of them spans."""
    var_pred_hidden_dim: Count = 256
    """Width of the predictors of duration, pitch and energy."""
    var_pred_kernel_size: Count = 3
    """Phones that their convolutions span."""
    var_pred_n_bins: Count = 256
    """Steps that pitch and energy are rounded to."""
    use_pitch: bool = False
    """Predict pitch, from the manifest's pitch column."""
    use_energy: bool = False
    """Predict energy, from the manifest's energy column."""
    speaker_embed_dim: Count = 256
    """Width of the learned vectors of a speaker set."""
    dropout: Rate = 0.2
    """Dropout on the embeddings and after each layer's convolutions."""
    attention_dropout: Rate = 0.0
    """Dropout on attention, with one mask per head and key."""
    var_pred_dropout: Rate = 0.5
    """Dropout in the predictors."""
    max_source_positions: Count = 1024
    """The most phones in a training example."""
    max_target_positions: Count = 4096
    """The most frames in a training example."""

    def __post_init__(self) -> None:
        self.check_attention(self.encoder_embed_dim, self.encoder_attention_heads, "encoder")
        self.check_attention(self.encoder_embed_dim, self.decoder_attention_heads, "decoder")
        if not self.fft_kernel_size % 2 or not self.var_pred_kernel_size % 2:
            raise ValueError("fft_kernel_size and var_pred_kernel_size must be odd.")

    @property
    def predictor(self) -> tuple[int, int, int, float]:
        """A variance predictor's input width, hidden width, kernel and dropout rate."""
        return self.encoder_embed_dim, self.var_pred_hidden_dim, self.var_pred_kernel_size, self.var_pred_dropout

    @property
    def contours(self) -> list[str]:
        return [name for name, used in (("pitch", self.use_pitch), ("energy", self.use_energy)) if used]


@options
class LossConfig:
    label_smoothing: Rate = 0.0
    """The probability that the other units take from the target."""
    dur_loss_weight: Weight = 1.0
    """Weight of the squared error of log(1 + duration)."""
