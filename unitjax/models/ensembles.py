"""One or more networks as a single predictor, with the step functions that decoding needs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from unitjax.data.formats.dictionary import EOS, UNK
from unitjax.models.dialogue import DialogueTransformer, Outputs
from unitjax.models.encoder_decoder import EncoderDecoder
from unitjax.models.layers.cache import Slots
from unitjax.models.layers.context import Context
from unitjax.models.losses import Inputs


class Prediction(NamedTuple):
    """The distribution of the next frame at each position."""

    log_probs: Array  # [B, C, position, V]
    durations: Array | None  # [B, C, position]


def mean_log_probs(logits: Sequence[Array]) -> Array:
    """The logarithm of the mean of several models' probabilities."""
    log_probs = list(map(jax.nn.log_softmax, logits))
    return log_probs[0] if len(logits) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), 0) - math.log(len(logits))


class DialogueEnsemble:
    """Averages the members' probabilities, and the durations of those that predict any."""

    def __init__(self, members: Sequence[DialogueTransformer], temperature: Array | None = None):
        self._members, self._temperature = members, temperature

    def __call__(self, tokens: Array) -> Outputs:
        """The outputs of a whole pass, with logits normalised."""
        return self._combine([member(tokens)[0] for member in self._members])

    def prefill(self, tokens: Array, slots: int) -> tuple[Prediction, Any]:
        pairs = zip(self._members, self.empty_cache(len(tokens), tokens.shape[1], slots), strict=True)
        return self._predict([member(tokens, cache=own) for member, own in pairs])

    def empty_cache(self, rows: int, channels: int, slots: int) -> Any:
        return tuple(member.empty_cache(rows, channels, slots) for member in self._members)

    def step(self, tokens: Array, positions: Array, cache: Any, write: Array, visible: Array) -> tuple[Prediction, Any]:
        pairs, context = (
            zip(self._members, cache, strict=True),
            Context(positions=positions, slots=Slots(write, visible)),
        )
        return self._predict([member(tokens, context, own) for member, own in pairs])

    def _predict(self, results: Sequence[tuple[Array, Any]]) -> tuple[Prediction, Any]:
        states, caches = zip(*results, strict=True)
        log_probs, durations = self._combine(states)
        # Symbols that the model reads but does not predict score as unknown ones.
        beyond = self._members[0].sizes.vocabulary - log_probs.shape[-1]
        own = jnp.concatenate([log_probs[..., 0, :], jnp.repeat(log_probs[..., 0, UNK : UNK + 1], beyond, -1)], -1)
        return Prediction(own, None if durations is None else durations[..., 0]), caches

    def _combine(self, states: Sequence[Array]) -> Outputs:
        outputs = [member.predict(state) for member, state in zip(self._members, states, strict=True)]
        temperature = 1 if self._temperature is None else self._temperature[:, None, None, None]
        durations = [output.durations for output in outputs if output.durations is not None]
        mean = mean_log_probs([output.logits / temperature for output in outputs])
        return Outputs(mean, jnp.stack(durations).mean(0) if durations else None)


class SequenceEnsemble:
    """Encoder-decoders that have read a batch's sources. It averages their probabilities.

    A row's "start" and "end" in the batch, such as language tags, stand in for the end-of-sentence symbol.
    """

    def __init__(self, members: Sequence[EncoderDecoder], batch: Inputs, temperature: Array):
        self._members = [(member.decoder, member.encode(batch)) for member in members]
        self._start, self._end, self._temperature = batch.get("start"), batch.get("end"), temperature

    def empty_cache(self, rows: int, channels: int, slots: int) -> Any:
        """The tokens of one step share a slot, however many channels they fill."""
        return [decoder.empty_cache(rows, 1, slots, encoded.output) for decoder, encoded in self._members]

    def step(self, tokens: Array, positions: Array, cache: Any, write: Array, visible: Array) -> tuple[Prediction, Any]:
        if self._start is not None:
            tokens = jnp.where(positions[:, None] == 0, self._start[:, None, None], tokens)
        context = Context(positions=positions, slots=Slots(write, visible))
        results = [
            decoder(tokens, context._replace(memory_lengths=encoded.lengths), own, self._temperature)
            for (decoder, encoded), own in zip(self._members, cache, strict=True)
        ]
        log_probs = mean_log_probs([logits for logits, _, _ in results])
        if self._end is not None:
            log_probs = log_probs.at[..., EOS].set(log_probs[jnp.arange(len(tokens)), :, :, self._end])
        return Prediction(log_probs, None), [own for _, _, own in results]
