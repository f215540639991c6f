"""dGSLM's multichannel transformer (arXiv 2203.16502). All channels share the weights.

Axes: B rows, C channels, T frames, D width, V vocabulary, H output heads.
"""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from unitjax.backend.plain import Backend
from unitjax.models.configs.dialogue import ModelConfig
from unitjax.models.layers.cache import LayerCache
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.linear import Linear, table
from unitjax.models.layers.stack import Stack, StackSettings, position_setting


class Sizes(NamedTuple):
    """What the data and the loss decide about the model."""

    vocabulary: int
    output_vocabulary: int
    positions: int
    heads: int  # head h of channel c predicts channel c + h, counting round
    durations: bool


class Outputs(NamedTuple):
    """Each head's prediction of the next unit and, if the model has them, of its duration."""

    logits: Float[Array, "B C T H V"]
    durations: Float[Array, "B C T H"] | None


class DialogueTransformer(Stack):
    """The dGSLM decoder. A call gives each frame's state, and `predict` the next unit and its duration from that."""

    config: ModelConfig

    def __init__(self, config: ModelConfig, sizes: Sizes, backend: Backend, rngs: nnx.Rngs):
        width, inputs, outputs = config.decoder_embed_dim, config.input_width, config.output_width
        self.sizes = sizes
        self.embedding = table(sizes.vocabulary, inputs, rngs)
        self.project_in = Linear(inputs, width, backend, rngs, bias=False) if inputs != width else None
        block = BlockSettings(
            width=width,
            heads=config.decoder_attention_heads,
            hidden=config.decoder_ffn_embed_dim,
            activation=config.activation_fn,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            activation_dropout=config.activation_dropout,
            backend=backend,
        )
        stack = StackSettings(
            depth=config.decoder_layers,
            dropout=config.dropout,
            scale_input=not config.no_scale_embedding,
            positions=position_setting(
                config.decoder_learned_pos, config.no_token_positional_embeddings, sizes.positions
            ),
            input_norm=config.layernorm_embedding,
            final_norm=not config.no_decoder_final_norm,
            cross_blocks=config.cross_layers,
            source_width=width,
        )
        super().__init__(config, stack, block, rngs)
        self.project_out = Linear(width, outputs, backend, rngs, bias=False) if outputs != width else None
        untied = sizes.heads - config.share_decoder_input_output_embed
        self.unit_heads = table(untied * sizes.output_vocabulary, outputs, rngs) if untied else None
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
        tokens: Int[Array, "B C T"],
        context: Context = Context(),
        cache: list[LayerCache] | None = None,
        *,
        depth: int | None = None,
    ) -> tuple[States, list[LayerCache]]:
        """The states after `depth` blocks, by default all, and the new cache."""
        x = self.embedding[...][tokens]
        x = x if self.project_in is None else self.project_in(x)
        states, cache = self.states(x, context, cache)
        return states[-1 if depth is None else depth], cache

    def predict(self, states: States) -> Outputs:
        x = self.apply_final_norm(states)
        x = x if self.project_out is None else self.project_out(x)
        tables = [self.embedding[...]] if self.config.share_decoder_input_output_embed else []
        tables += [] if self.unit_heads is None else [self.unit_heads[...]]
        logits = self.backend.linear(x, jnp.concatenate(tables)).reshape(*x.shape[:-1], self.sizes.heads, -1)
        return Outputs(logits, None if self.duration_heads is None else self.duration_heads(x))
