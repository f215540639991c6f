"""Transformers from tokens or speech to tokens, with auxiliary heads on their inner layers.

Axes: B rows, S source positions, T decoder steps, C tokens to a step, D width, V vocabulary.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from unitjax.backend.arrays import Taps
from unitjax.backend.plain import Backend
from unitjax.data.formats.dictionary import PAD
from unitjax.models.configs.transformer import DecoderConfig, Side, SpeechModelConfig, TextModelConfig
from unitjax.models.layers.cache import LayerCache
from unitjax.models.layers.context import BlockSettings, Context, States
from unitjax.models.layers.dropout import DropoutRng, split
from unitjax.models.layers.linear import Convolution, Linear, table
from unitjax.models.layers.speaker import SpeakerMixer, Speakers
from unitjax.models.layers.stack import Stack, StackSettings, position_setting
from unitjax.models.losses import Inputs

AuxiliaryOutputs = dict[str, tuple[Float[Array, "B 1 T V"], Int[Array, " B"]]]  # logits and input lengths, by task


class Encoded(NamedTuple):
    """An encoder's output, which the decoder and the auxiliary heads attend to."""

    output: Float[Array, "B 1 S D"]
    lengths: Int[Array, " B"]
    layers: list[States]  # each layer's output, before the final norm


def _block_settings(config: DecoderConfig, side: Side, backend: Backend) -> BlockSettings:
    return BlockSettings(
        width=getattr(config, f"{side}_embed_dim"),
        heads=getattr(config, f"{side}_attention_heads"),
        hidden=getattr(config, f"{side}_ffn_embed_dim"),
        activation=config.activation_fn,
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        activation_dropout=config.activation_dropout,
        backend=backend,
        norm_first=getattr(config, f"{side}_normalize_before"),
    )


def _stack_settings(
    config: DecoderConfig, side: Side, *, tokens: bool = True, source_width: int | None = None
) -> StackSettings:
    limit = getattr(config, "max_source_positions" if side == "encoder" else "max_target_positions")
    learned = getattr(config, f"{side}_learned_pos", False)
    return StackSettings(
        depth=getattr(config, f"{side}_layers"),
        dropout=config.dropout,
        scale_input=not config.no_scale_embedding,
        positions=position_setting(learned, tokens and config.no_token_positional_embeddings, limit),
        input_norm=tokens and config.layernorm_embedding,
        final_norm=getattr(config, f"{side}_normalize_before"),
        cross_blocks=config.decoder_layers if source_width else 0,
        source_width=source_width,
    )


class TokenEncoder(Stack):
    """A transformer encoder of text or units. With shared embeddings it has no table, and reads the decoder's."""

    def __init__(self, config: TextModelConfig, vocabulary: int, backend: Backend, rngs: nnx.Rngs):
        layer = _block_settings(config, "encoder", backend)
        super().__init__(config, _stack_settings(config, "encoder"), layer, rngs)
        self.embedding = None if config.share_all_embeddings else table(vocabulary, layer.width, rngs)

    def __call__(self, batch: Inputs, rng: DropoutRng | None, target_embedding: Float[Array, "V D"]) -> Encoded:
        """The source [B, S] is padded on the left. Attention kernels want the padding last."""
        source, lengths = batch["source"], batch["source_lengths"]
        tokens = jnp.take_along_axis(source, (jnp.arange(source.shape[1]) - lengths[:, None]) % source.shape[1], 1)
        embedding = target_embedding if self.embedding is None else self.embedding[...]
        states, _ = self.states(embedding[tokens[:, None]], Context(rng, lengths))
        return Encoded(self.apply_final_norm(states[-1]), lengths, states[1:])


class SpeechEncoder(Stack):
    """A transformer encoder of speech features, after strided convolutions that each halve the frame rate."""

    def __init__(
        self, config: SpeechModelConfig, features: int, speakers: Speakers | None, backend: Backend, rngs: nnx.Rngs
    ):
        layer, kernels = _block_settings(config, "encoder", backend), config.conv_kernel_sizes
        super().__init__(config, _stack_settings(config, "encoder", tokens=False), layer, rngs)
        widths = [features, *[config.conv_channels // 2] * (len(kernels) - 1), layer.width]
        self.subsampler = nnx.List(
            Convolution(inputs, 2 * outputs, Taps(kernel, stride=2), backend, rngs, gain=1 / 3)
            for (inputs, outputs), kernel in zip(itertools.pairwise(widths), kernels, strict=True)
        )
        self.speaker = SpeakerMixer(layer.width, speakers, backend, rngs) if speakers else None

    def __call__(self, batch: Inputs, rng: DropoutRng | None, target_embedding: Float[Array, "V D"]) -> Encoded:
        """The source [B, S, feature] is padded on the right."""
        x, lengths = batch["source"][:, None], batch["source_lengths"]
        for convolution in self.subsampler:
            x, lengths = jax.nn.glu(convolution(x, lengths)), -(-lengths // 2)
        states, _ = self.states(x, Context(rng, lengths))
        output = self.apply_final_norm(states[-1])
        return Encoded(output if self.speaker is None else self.speaker(output, batch["speaker"]), lengths, states[1:])


class TokenDecoder(Stack):
    """An autoregressive transformer decoder that reads and predicts `per_step` tokens at each step."""

    def __init__(
        self,
        config: DecoderConfig,
        vocabulary: int,
        source_width: int,
        backend: Backend,
        rngs: nnx.Rngs,
        per_step: int = 1,
    ):
        layer, width = _block_settings(config, "decoder", backend), config.decoder_embed_dim
        super().__init__(config, _stack_settings(config, "decoder", source_width=source_width), layer, rngs)
        self.embedding = table(vocabulary, width, rngs)
        tied = config.share_decoder_input_output_embed or getattr(config, "share_all_embeddings", False)
        self.output_table = None if tied else table(vocabulary, width, rngs)
        self.join = Linear(per_step * width, width, backend, rngs, gain=1.0, bias=False) if per_step > 1 else None
        self.fork = Linear(width, per_step * width, backend, rngs, gain=1.0, bias=False) if per_step > 1 else None

    def __call__(
        self,
        tokens: Int[Array, "B C T"],
        context: Context,
        cache: list[LayerCache] | None = None,
        temperature: Float[Array, " C"] | None = None,
    ) -> tuple[Float[Array, "B C T V"], list[States], list[LayerCache]]:
        """The logits, the embeddings followed by each layer's output, and the new cache."""
        rows, per_step, steps = tokens.shape
        x = self.embedding[...][tokens]
        x = x if self.join is None else self.join(x.swapaxes(1, 2).reshape(rows, 1, steps, -1))
        states, cache = self.states(x, context, cache)
        x = self.apply_final_norm(states[-1])
        x = x if self.fork is None else self.fork(x).reshape(rows, steps, per_step, -1).swapaxes(1, 2)
        x = x if temperature is None else x / temperature[:, None, None]  # far smaller than the logits
        weights = self.embedding if self.output_table is None else self.output_table
        return self.backend.linear(x.astype(self.backend.dtype), weights[...]), states, cache


@dataclasses.dataclass(frozen=True)
class Head:
    """An auxiliary task's model: a transformer decoder, or without one a linear map for CTC."""

    name: str
    vocabulary: int
    on_decoder: bool
    layer: int | None  # an index into the encoder's layers, or the decoder's embeddings and layers; None is the output
    decoder: DecoderConfig | None


class EncoderDecoder(nnx.Module):
    """A sequence-to-sequence transformer with the heads of its auxiliary tasks."""

    def __init__(
        self, encoder: TokenEncoder | SpeechEncoder, decoder: TokenDecoder, heads: tuple[Head, ...], rngs: nnx.Rngs
    ):
        def build(head: Head) -> nnx.Module:
            width = (decoder if head.on_decoder else encoder).width
            if head.decoder is None:
                return Linear(width, head.vocabulary, decoder.backend, rngs)
            return TokenDecoder(head.decoder, head.vocabulary, width, decoder.backend, rngs)

        self.encoder, self.decoder, self.heads = encoder, decoder, heads
        self.auxiliary: nnx.List = nnx.List(map(build, heads))

    def encode(self, batch: Inputs, rng: DropoutRng | None = None) -> Encoded:
        return self.encoder(batch, rng, self.decoder.embedding[...])

    def __call__(
        self, batch: Inputs, rng: DropoutRng | None = None
    ) -> tuple[Float[Array, "B C T V"], AuxiliaryOutputs]:
        """The decoder's logits, and the outputs of the auxiliary heads whose targets are in the batch."""
        encoder_rng, decoder_rng, *rngs = split(rng, 2 + len(self.heads))
        encoded = self.encode(batch, encoder_rng)
        logits, states, _ = self.decoder(
            batch["previous"], Context(decoder_rng, memory=encoded.output, memory_lengths=encoded.lengths)
        )
        auxiliary = {}
        for head, module, own_rng in zip(self.heads, self.auxiliary, rngs, strict=True):
            if f"{head.name}.target" not in batch:
                continue
            x = encoded.output if head.layer is None else (states if head.on_decoder else encoded.layers)[head.layer]
            lengths = (batch["target"][:, 0] != PAD).sum(1) if head.on_decoder else encoded.lengths
            if head.decoder is None:
                auxiliary[head.name] = module(x), lengths
            else:
                previous = batch[f"{head.name}.previous"]
                auxiliary[head.name] = module(previous, Context(own_rng, memory=x, memory_lengths=lengths))[0], lengths
        return logits, auxiliary
