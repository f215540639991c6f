"""The options of the dialogue model and of its loss."""

from typing import Annotated

import pydantic

from unitjax.core.errors import UserError
from unitjax.core.options import Activation, Count, Depth, Positive, Rate, Weight, options, refuse_set
from unitjax.models.configs.block import BlockConfig


@options
class ModelConfig(BlockConfig):
    decoder_layers: Depth = 6
    """Transformer layers."""
    decoder_cross_layers: Annotated[int, pydantic.Field(ge=-1)] = -1
    """How many of the last layers attend across channels; -1 for all."""
    decoder_embed_dim: Count = 512
    """Width of the model."""
    decoder_ffn_embed_dim: Count = 2048
    """Width of the feed-forward blocks."""
    decoder_attention_heads: Count = 8
    """Attention heads."""
    decoder_input_dim: Count | None = None
    """Width of the unit embeddings, if not the model's."""
    decoder_output_dim: Count | None = None
    """Width under the output layer, if not the model's."""
    activation_fn: Activation = "relu"
    """Activation of the feed-forward blocks."""
    dropout: Rate = 0.1
    """Dropout on the embeddings and on each block's output."""
    attention_dropout: Rate = 0.0
    """Dropout on attention, with one mask per head and key."""
    activation_dropout: Rate = 0.0
    """Dropout inside the feed-forward blocks."""
    share_decoder_input_output_embed: bool = False
    """Use the unit embeddings as the output layer."""
    embedded_runs: Annotated[int, pydantic.Field(ge=0, le=16)] = 0
    """Add to each frame's input the lengths and units of this many of its channel's latest runs, its own included."""
    decoder_learned_pos: bool = False
    """Learn the position embeddings instead of using sinusoids."""
    no_token_positional_embeddings: bool = False
    """Add no position embeddings."""
    layernorm_embedding: bool = False
    """Normalise the embeddings."""
    no_scale_embedding: bool = False
    """Do not multiply the embeddings by the square root of the width."""
    no_decoder_final_norm: bool = False
    """Leave out the norm after the last layer."""
    max_target_positions: Count | None = None
    """The longest sequence that the model reads; by default one block."""

    def __post_init__(self) -> None:
        if self.decoder_cross_layers > self.decoder_layers:
            raise ValueError(f"decoder_cross_layers cannot exceed decoder_layers, which is {self.decoder_layers}.")
        self.check_attention(self.decoder_embed_dim, self.decoder_attention_heads, "decoder")
        if self.share_decoder_input_output_embed and self.input_width != self.output_width:
            raise ValueError("Tied embeddings need decoder_input_dim and decoder_output_dim to be equal.")

    @property
    def input_width(self) -> int:
        return self.decoder_input_dim or self.decoder_embed_dim

    @property
    def output_width(self) -> int:
        return self.decoder_output_dim or self.decoder_embed_dim

    @property
    def cross_layers(self) -> int:
        return self.decoder_layers if self.decoder_cross_layers < 0 else self.decoder_cross_layers


@options
class LossConfig:
    next_unit_prediction: bool = False
    """Predict every frame's unit. This is also what is learned if no target is chosen."""
    edge_unit_prediction: bool = True
    """Predict the unit where it changes."""
    duration_prediction: bool = True
    """Predict how long each unit lasts."""
    duration_distribution: bool = False
    """Predict a duration as a probability on each frame that the run ends there, instead of as one number."""
    delayed_duration_target: bool = True
    """Predict a duration one frame later, when its unit is known."""
    max_target_durations: Count | None = 256
    """Longer durations count as this many frames."""
    general_unit_loss_weight: Positive = 1.0
    """Weight of the next-unit loss."""
    edge_unit_loss_weight: Positive = 1.0
    """Weight of the edge loss."""
    duration_loss_weight: Positive = 1.0
    """Weight of the duration loss."""
    turn_loss_weight: Weight = 0.0
    """Weight of predicting who speaks in the next two seconds. With 0, or with no silent units, nothing does."""
    main_and_cross_weights: tuple[Weight, Weight] = (1.0, 0.0)
    """Weights of predicting a channel from itself and from each other channel."""
    channel_weights: tuple[Weight, ...] | None = None
    """A weight for each channel, in the order of their sorted names."""

    def __post_init__(self) -> None:
        if not any(self.main_and_cross_weights) or not any(self.channel_weights or [1]):
            raise ValueError("main_and_cross_weights and channel_weights each need a weight above 0.")

    def refuse_unused(self, channels: int) -> None:
        """Refuses the options of targets that are off. It is no part of construction: checkpoints may record them."""
        options_by_target = {
            "next": ("next_unit_prediction", ["general_unit_loss_weight"]),
            "edge": ("edge_unit_prediction", ["edge_unit_loss_weight"]),
            "duration": ("duration_prediction", ["duration_loss_weight", "max_target_durations"]),
        }
        for target, (switch, names) in options_by_target.items():
            if target not in self.target_weights:
                refuse_set(self, names, f"has no effect while {switch} is off")
        if self.predicts_stops:
            refuse_set(self, ["delayed_duration_target", "max_target_durations"], "is not for a duration_distribution")
        if channels == 1 and self.main_and_cross_weights[1]:
            raise UserError("The second of main_and_cross_weights has no effect with one channel.")

    @property
    def predicts_stops(self) -> bool:
        """Whether each frame has a probability that its run ends."""
        return self.duration_prediction and self.duration_distribution

    @property
    def predicts_lengths(self) -> bool:
        """Whether each run has one predicted length, as in the dGSLM paper."""
        return self.duration_prediction and not self.duration_distribution

    @property
    def target_weights(self) -> dict[str, float]:
        """The weight of each target that is learned: "next", "edge" or "duration"."""
        choices = {
            "next": (self.next_unit_prediction, self.general_unit_loss_weight),
            "edge": (self.edge_unit_prediction, self.edge_unit_loss_weight),
            "duration": (self.duration_prediction, self.duration_loss_weight),
        }
        chosen = {target: weight for target, (wanted, weight) in choices.items() if wanted}
        return chosen or {"next": self.general_unit_loss_weight}
