"""dGSLM's multichannel transformer (arXiv 2203.16502). All channels share the weights.

Axes: B rows, C channels, T frames, D width, V vocabulary, H output heads.
"""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jax import Array, lax

from unitjax.models.cache import Slots
from unitjax.models.dropout import Noise, dropout, split
from unitjax.models.layers import (
    Activation,
    LayerCache,
    LayerSettings,
    Linear,
    TransformerLayer,
    apply_and_recompute,
    apply_layer,
    sinusoids,
)
from unitjax.models.norm import LayerNorm
from unitjax.models.numerics import Numerics, project
from unitjax.options import Count, Rate, options

FIRST_POSITION = 2  # fairseq counts positions from just past the padding id


@options
class ModelConfig:
    decoder_layers: Annotated[Count, pydantic.Field(le=1000)] = 6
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
    checkpoint_activations: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        if self.decoder_cross_layers > self.decoder_layers:
            raise ValueError(f"decoder_cross_layers cannot exceed decoder_layers, which is {self.decoder_layers}.")
        if self.decoder_embed_dim % self.decoder_attention_heads:
            raise ValueError("decoder_embed_dim must be a multiple of decoder_attention_heads.")
        if self.share_decoder_input_output_embed and self.input_width != self.output_width:
            raise ValueError("Tied embeddings need decoder_input_dim and decoder_output_dim to be equal.")
        if self.decoder_learned_pos and self.no_token_positional_embeddings:
            raise ValueError("decoder_learned_pos and no_token_positional_embeddings exclude each other.")

    @property
    def input_width(self) -> int:
        return self.decoder_input_dim or self.decoder_embed_dim

    @property
    def output_width(self) -> int:
        return self.decoder_output_dim or self.decoder_embed_dim

    @property
    def cross_layers(self) -> int:
        return self.decoder_layers if self.decoder_cross_layers < 0 else self.decoder_cross_layers


class Sizes(NamedTuple):
    """What the data and the loss decide about the model."""

    vocabulary: int
    output_vocabulary: int
    positions: int
    heads: int  # head h of channel c predicts channel c + h, counting round
    durations: bool


class Outputs(NamedTuple):
    logits: Array  # [B, C, T, H, V]
    durations: Array | None  # [B, C, T, H]


class DialogueTransformer(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes, numerics: Numerics, rngs: nnx.Rngs):
        width, inputs, outputs = config.decoder_embed_dim, config.input_width, config.output_width
        self.config, self.sizes, self.numerics = config, sizes, numerics

        def table(rows: int, columns: int) -> nnx.Param:
            return nnx.Param(jax.random.normal(rngs.params(), (rows, columns)) * columns**-0.5)

        self.embedding = table(sizes.vocabulary, inputs)
        self.project_in = Linear(inputs, width, numerics, rngs, bias=False) if inputs != width else None
        self.positions = table(sizes.positions, width) if config.decoder_learned_pos else None
        self.embedding_norm = LayerNorm(width) if config.layernorm_embedding else None
        settings = LayerSettings(
            width=width,
            heads=config.decoder_attention_heads,
            hidden=config.decoder_ffn_embed_dim,
            activation=config.activation_fn,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            activation_dropout=config.activation_dropout,
            numerics=numerics,
        )
        plain = config.decoder_layers - config.cross_layers
        self.layers = nnx.List(TransformerLayer(settings, rngs, cross=i >= plain) for i in range(config.decoder_layers))
        self.final_norm = None if config.no_decoder_final_norm else LayerNorm(width)
        self.project_out = Linear(width, outputs, numerics, rngs, bias=False) if outputs != width else None
        untied = sizes.heads - config.share_decoder_input_output_embed
        self.unit_heads = table(untied * sizes.output_vocabulary, outputs) if untied else None
        self.duration_heads = None
        if sizes.durations:
            self.duration_heads = nnx.data(
                nnx.Linear(
                    outputs,
                    sizes.heads,
                    kernel_init=nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
                    precision=lax.Precision.HIGHEST,  # bfloat16 cannot tell long durations apart
                    rngs=rngs,
                )
            )

    def __call__(
        self,
        tokens: Array,
        *,
        noise: Noise | None = None,
        positions: Array | None = None,
        cache: list[LayerCache] | None = None,
        slots: Slots | None = None,
        depth: int | None = None,
    ) -> tuple[Array, list[LayerCache]]:
        """Tokens [B, C, T] at `positions` [B, T] to states [B, C, T, D] after `depth` layers, and the new cache."""
        embedding_noise, *noises = split(noise, 1 + len(self.layers))
        x = self._embed(tokens, jnp.arange(tokens.shape[-1])[None] if positions is None else positions)
        x = dropout(x, self.config.dropout, embedding_noise)
        apply = apply_and_recompute if self.config.checkpoint_activations else apply_layer
        updated = []
        for index, layer in enumerate(list(self.layers)[:depth]):
            x, layer_cache = apply(layer, x, noises[index], cache[index] if cache else {}, slots)
            updated.append(layer_cache)
        return x, updated

    def predict(self, states: Array) -> Outputs:
        x = states if self.final_norm is None else self.final_norm(states)
        x = x if self.project_out is None else self.project_out(x)
        tables = [self.embedding[...]] if self.config.share_decoder_input_output_embed else []
        tables += [] if self.unit_heads is None else [self.unit_heads[...]]
        logits = project(x, jnp.concatenate(tables), self.numerics).reshape(*x.shape[:-1], self.sizes.heads, -1)
        return Outputs(logits, None if self.duration_heads is None else self.duration_heads(x))

    def empty_cache(self, rows: int, channels: int, capacity: int) -> list[LayerCache]:
        return [layer.empty_cache(rows, channels, capacity) for layer in self.layers]

    def _embed(self, tokens: Array, positions: Array) -> Array:
        config = self.config
        x = self.embedding[...][tokens]
        x = x if self.project_in is None else self.project_in(x)
        x = x if config.no_scale_embedding else x * math.sqrt(config.decoder_embed_dim)
        if self.positions is not None:
            x += self.positions[...][positions][:, None]
        elif not config.no_token_positional_embeddings:
            x += sinusoids(positions + FIRST_POSITION, config.decoder_embed_dim)[:, None]
        return x if self.embedding_norm is None else self.embedding_norm(x)
