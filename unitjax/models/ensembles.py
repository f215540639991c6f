"""One or more networks as a single predictor, with the step functions that decoding needs.

Axes: B rows, C channels, T frames, S cache slots, V vocabulary.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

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
    turns: Float[Array, "B C T spans"] | None = None  # log-odds


def mean_log_probs(logits: Sequence[Float[Array, "... V"]]) -> Float[Array, "... V"]:
    """The logarithm of the mean of several models' probabilities."""
    log_probs = list(map(jax.nn.log_softmax, logits))
    return log_probs[0] if len(logits) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), 0) - math.log(len(logits))


class DialogueEnsemble:
    """Dialogue models as one. It averages their probabilities, and the durations of those that predict any."""

    def __init__(
        self,
        members: Sequence[DialogueTransformer],
        temperature: Float[ArrayLike, " C"] | None = None,
        duration_temperature: Array | float = 1,
    ):
        self._members, self._duration_temperature = members, duration_temperature
        self._temperature = 1 if temperature is None else jnp.reshape(temperature, (-1, 1, 1, 1))

    def __call__(self, tokens: Int[Array, "B C T"]) -> Outputs:
        """The outputs of a whole pass, whose logits are the next frame's log-probabilities."""
        return self._combine(tokens, [member(tokens)[0] for member in self._members])

    def prefill(self, tokens: Int[Array, "B C T"], slots: int) -> tuple[Prediction, Caches]:
        pairs = zip(self._members, self.empty_cache(len(tokens), tokens.shape[1], slots), strict=True)
        return self._predict(tokens, [member(tokens, cache=own) for member, own in pairs])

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
        return self._predict(tokens, [member(tokens, context, own) for member, own in pairs])

    def _predict(self, tokens: Array, results: Sequence[tuple[States, list[LayerCache]]]) -> tuple[Prediction, Caches]:
        states, caches = zip(*results, strict=True)
        log_probs, durations, _, turns = self._combine(tokens, states)
        # Symbols that the model reads but does not predict score as unknown ones.
        beyond = self._members[0].sizes.vocabulary - log_probs.shape[-1]
        own = jnp.concatenate([log_probs[..., 0, :], jnp.repeat(log_probs[..., 0, UNK : UNK + 1], beyond, -1)], -1)
        return Prediction(own, None if durations is None else durations[..., 0], turns), caches

    def _combine(self, tokens: Array, states: Sequence[States]) -> Outputs:
        outputs = [member.predict(state) for member, state in zip(self._members, states, strict=True)]
        logits = [output.frame_logits(tokens, self._temperature, self._duration_temperature) for output in outputs]
        durations = [output.durations for output in outputs if output.durations is not None]
        turns = [output.turns for output in outputs if output.turns is not None]
        return Outputs(
            mean_log_probs(logits),
            jnp.stack(durations).mean(0) if durations else None,
            turns=_mean_log_odds(jnp.stack(turns)) if turns else None,
        )


def _mean_log_odds(log_odds: Float[Array, "members ..."]) -> Float[Array, "..."]:
    """The log-odds of the mean of several probabilities."""
    return jax.nn.logsumexp(jax.nn.log_sigmoid(log_odds), 0) - jax.nn.logsumexp(jax.nn.log_sigmoid(-log_odds), 0)


class SequenceEnsemble:
    """Encoder-decoders that have read a batch's sources. It averages their probabilities.

    A row's "start" and "end" in the batch, such as language tags, stand in for the end-of-sentence symbol.
    """

    def __init__(self, members: Sequence[EncoderDecoder], batch: Inputs, temperature: Float[ArrayLike, " C"]):
        self._members = [(member.decoder, member.encode(batch)) for member in members]
        self._start, self._end, self._temperature = batch.get("start"), batch.get("end"), jnp.asarray(temperature)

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
