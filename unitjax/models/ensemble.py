"""One or more dialogue models as a single predictor, with the step functions that decoding needs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from unitjax.data.dictionary import UNK
from unitjax.decode.rules import logit_divisor
from unitjax.decode.state import Prediction
from unitjax.models.cache import Slots
from unitjax.models.dialogue import DialogueTransformer, Outputs


class Ensemble:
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
        pairs, slots = zip(self._members, cache, strict=True), Slots(write, visible)
        return self._predict([member(tokens, positions=positions, cache=own, slots=slots) for member, own in pairs])

    def _predict(self, results: Sequence[tuple[Array, Any]]) -> tuple[Prediction, Any]:
        states, caches = zip(*results, strict=True)
        log_probs, durations = self._combine(states)
        # Symbols that the model reads but does not predict score as unknown ones.
        beyond = self._members[0].sizes.vocabulary - log_probs.shape[-1]
        own = jnp.concatenate([log_probs[..., 0, :], jnp.repeat(log_probs[..., 0, UNK : UNK + 1], beyond, -1)], -1)
        return Prediction(own, None if durations is None else durations[..., 0]), caches

    def _combine(self, states: Sequence[Array]) -> Outputs:
        outputs = [member.predict(state) for member, state in zip(self._members, states, strict=True)]
        temperature = 1 if self._temperature is None else logit_divisor(self._temperature)[:, None, None, None]
        log_probs = [jax.nn.log_softmax(output.logits / temperature) for output in outputs]
        durations = [output.durations for output in outputs if output.durations is not None]
        mean = log_probs[0] if len(outputs) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), 0) - math.log(len(outputs))
        return Outputs(mean, jnp.stack(durations).mean(0) if durations else None)
