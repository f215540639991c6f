"""One or more networks as a single predictor, with the step functions that decoding needs.

Axes: B rows, C channels, T frames, S cache slots, V vocabulary.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from unitjax.data.formats.dictionary import EOS, UNK
from unitjax.models.dialogue import DialogueTransformer, Outputs
from unitjax.models.encoder_decoder import EncoderDecoder
from unitjax.models.layers.cache import LayerCache, Slots
from unitjax.models.layers.context import Context, States
from unitjax.models.losses import Inputs

Caches = Sequence[list[LayerCache]]  # one for each member


class Prediction(NamedTuple):
    """The distribution of the next frame at each position."""

    log_probs: Float[Array, "B C T V"]
    durations: Float[Array, "B C T"] | None


def mean_log_probs(logits: Sequence[Float[Array, "... V"]]) -> Float[Array, "... V"]:
    """The logarithm of the mean of several models' probabilities."""
    log_probs = list(map(jax.nn.log_softmax, logits))
    return log_probs[0] if len(logits) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), 0) - math.log(len(logits))


class DialogueEnsemble:
    """Dialogue models as one. It averages their probabilities, and the durations of those that predict any."""

    def __init__(self, members: Sequence[DialogueTransformer], temperature: Float[Array, " C"] | None = None):
        self._members, self._temperature = members, temperature

    def __call__(self, tokens: Int[Array, "B C T"]) -> Outputs:
        """The outputs of a whole pass, with logits normalised."""
        return self._combine([member(tokens)[0] for member in self._members])

    def prefill(self, tokens: Int[Array, "B C T"], slots: int) -> tuple[Prediction, Caches]:
        pairs = zip(self._members, self.empty_cache(len(tokens), tokens.shape[1], slots), strict=True)
        return self._predict([member(tokens, cache=own) for member, own in pairs])

    def empty_cache(self, rows: int, channels: int, slots: int) -> Caches:
        return tuple(member.empty_cache(rows, channels, slots) for member in self._members)

    def step(
        self,
        tokens: Int[Array, "B C T"],
        positions: Int[Array, "B T"],
        cache: Caches,
        write: Int[Array, "B T"],
        visible: Bool[Array, "B T S"],
    ) -> tuple[Prediction, Caches]:
        pairs = zip(self._members, cache, strict=True)
        context = Context(positions=positions, slots=Slots(write, visible))
        return self._predict([member(tokens, context, own) for member, own in pairs])

    def _predict(self, results: Sequence[tuple[States, list[LayerCache]]]) -> tuple[Prediction, Caches]:
        states, caches = zip(*results, strict=True)
        log_probs, durations = self._combine(states)
        # Symbols that the model reads but does not predict score as unknown ones.
        beyond = self._members[0].sizes.vocabulary - log_probs.shape[-1]
        own = jnp.concatenate([log_probs[..., 0, :], jnp.repeat(log_probs[..., 0, UNK : UNK + 1], beyond, -1)], -1)
        return Prediction(own, None if durations is None else durations[..., 0]), caches

    def _combine(self, states: Sequence[States]) -> Outputs:
        outputs = [member.predict(state) for member, state in zip(self._members, states, strict=True)]
        temperature = 1 if self._temperature is None else self._temperature[:, None, None, None]
        durations = [output.durations for output in outputs if output.durations is not None]
        mean = mean_log_probs([output.logits / temperature for output in outputs])
        return Outputs(mean, jnp.stack(durations).mean(0) if durations else None)


class SequenceEnsemble:
    """Encoder-decoders that have read a batch's sources. It averages their probabilities.

    A row's "start" and "end" in the batch, such as language tags, stand in for the end-of-sentence symbol.
    """

    def __init__(self, members: Sequence[EncoderDecoder], batch: Inputs, temperature: Float[Array, " C"]):
        self._members = [(member.decoder, member.encode(batch)) for member in members]
        self._start, self._end, self._temperature = batch.get("start"), batch.get("end"), temperature

    def empty_cache(self, rows: int, channels: int, slots: int) -> Caches:
        """The tokens of one step share a slot, however many channels they fill."""
        return [decoder.empty_cache(rows, 1, slots, encoded.output) for decoder, encoded in self._members]

    def step(
        self,
        tokens: Int[Array, "B C T"],
        positions: Int[Array, "B T"],
        cache: Caches,
        write: Int[Array, "B T"],
        visible: Bool[Array, "B T S"],
    ) -> tuple[Prediction, Caches]:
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
