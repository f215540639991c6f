"""A model's predictions of who speaks next."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from unitjax.data.batching.targets import TURN_SPANS

TurnPredictions = dict[str, dict[str, Float[np.ndarray, " frames"]]]  # probabilities by speaker, "now" and "future"


def from_log_odds(
    log_odds: Float[np.ndarray, "channels frames spans"], channels: Sequence[str], speakers: Sequence[str]
) -> TurnPredictions:
    probabilities = dict(zip(channels, 0.5 + 0.5 * np.tanh(log_odds / 2), strict=True))
    return {name: dict(zip(TURN_SPANS, probabilities[name].T, strict=True)) for name in speakers}
