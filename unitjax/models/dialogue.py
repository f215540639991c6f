"""dGSLM's multichannel transformer (arXiv 2203.16502). All channels share the weights.

Axes: B rows, C channels, T frames, D width, V vocabulary, H output heads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from unitjax.backend.plain import Backend
from unitjax.data.batching.targets import TURN_SPANS
from unitjax.models.configs.dialogue import ModelConfig
from unitjax.models.layers.cache import LayerCache
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.linear import Linear, table
from unitjax.models.layers.runs import RunEmbedding
from unitjax.models.layers.stack import Stack, StackSettings, position_setting


class Sizes(NamedTuple):
    """What the data and the loss decide about the model."""

    vocabulary: int
    output_vocabulary: int
    positions: int
    heads: int  # head h of channel c predicts channel c + h, counting round
    durations: bool  # a length for each run
    stops: bool = False  # or a probability on each frame that the run ends
    turns: bool = False


class Outputs(NamedTuple):
    """What the heads predict at each position. A head that the model does not have gives None."""

    logits: Float[Array, "B C T H V"]  # of the next unit; with `stops`, of the next run's
    durations: Float[Array, "B C T H"] | None = None
    stops: Float[Array, "B C T H"] | None = None  # the log-odds that the present run ends
    turns: Float[Array, "B C T spans"] | None = None  # the log-odds of speech in each of `TURN_SPANS`

    def frame_logits(
        self, tokens: Int[Array, "B C T"], temperature: Array | float = 1, duration_temperature: Array | float = 1
    ) -> Float[Array, "B C T H V"]:
        """The logits of the frame after each of `tokens`.

        With `stops`, the present unit gets the probability that its run goes on, and the other units share the rest.
        `duration_temperature` then multiplies the rate at which runs end.
        """
        logits = self.logits / temperature
        if self.stops is None:
            return logits
        present = self.is_unit(tokens)
        stop_rate = jnp.maximum(duration_temperature * jax.nn.softplus(self.stops), 1e-30)[..., None]
        other_units = jax.nn.log_softmax(jnp.where(present, -jnp.inf, logits))
        return jnp.where(present, -stop_rate, jax.nn.log1mexp(stop_rate) + other_units)

    def is_unit(self, tokens: Int[Array, "B C T"]) -> Bool[Array, "B C T H V"]:
        """The mask of the logits that belong to these tokens."""
        heads, vocabulary = self.logits.shape[-2:]
        return per_head(tokens, heads)[..., None] == jnp.arange(vocabulary)


def per_head(x: Shaped[Array, "B C T"], heads: int) -> Shaped[Array, "B C T H"]:
    """For each head of each channel, the channel that it predicts."""
    return jnp.stack([jnp.roll(x, -head, axis=1) for head in range(heads)], -1)


class DialogueTransformer(Stack):
    """The dGSLM decoder. A call gives each frame's state, and `predict` the heads' outputs from that."""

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
        self.duration_heads = _narrow_head(outputs, sizes.heads, rngs) if sizes.durations else None
        self.stop_heads = _narrow_head(outputs, sizes.heads, rngs) if sizes.stops else None
        self.turn_head = _narrow_head(outputs, len(TURN_SPANS), rngs) if sizes.turns else None
        runs = config.embedded_runs
        self.run_embedding = RunEmbedding(runs, sizes.vocabulary, inputs, rngs) if runs else None

    def __call__(
        self,
        tokens: Int[Array, "B C T"],
        context: Context = Context(),
        cache: list[LayerCache] | None = None,
        *,
        depth: int | None = None,
    ) -> tuple[States, list[LayerCache]]:
        """The states after `depth` blocks, by default all, and the new cache."""
        x, run_caches = self.embedding[...][tokens], []
        if self.run_embedding is not None:
            runs, history = self.run_embedding(tokens, context, cache[-1]["runs"] if cache else None)
            x, run_caches = x + runs, [] if history is None else [{"runs": history}]
        x = x if self.project_in is None else self.project_in(x)
        states, cache = self.states(x, context, cache)
        return states[-1 if depth is None else depth], cache + run_caches

    def empty_cache(self, rows: int, channels: int, slots: int, memory: States | None = None) -> list[LayerCache]:
        """The blocks' caches and, last, that of the run embedding if there is one."""
        runs = [] if self.run_embedding is None else [{"runs": self.run_embedding.empty_cache(rows, channels, slots)}]
        return super().empty_cache(rows, channels, slots, memory) + runs

    def predict(self, states: States) -> Outputs:
        x = self.apply_final_norm(states)
        x = x if self.project_out is None else self.project_out(x)
        tables = [self.embedding[...]] if self.config.share_decoder_input_output_embed else []
        tables += [] if self.unit_heads is None else [self.unit_heads[...]]
        logits = self.backend.linear(x, jnp.concatenate(tables)).reshape(*x.shape[:-1], self.sizes.heads, -1)
        narrow_heads = self.duration_heads, self.stop_heads, self.turn_head
        return Outputs(logits, *(None if head is None else head(x) for head in narrow_heads))


def _narrow_head(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A linear map to a few numbers. It stays in float32, since bfloat16 cannot tell long durations apart."""
    uniform = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    return nnx.Linear(inputs, outputs, kernel_init=uniform, precision=lax.Precision.HIGHEST, rngs=rngs)
