"""Tests such as sWUGGY and sBLIMP: does a model prefer the right one of two utterances?"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from unitjax.core.errors import UserError
from unitjax.data.formats.json_lines import Record
from unitjax.data.records import channel_symbols

if TYPE_CHECKING:
    from unitjax.tasks.dialogue.model import DialogueModel

SIDES = ("good", "bad")
Utterance = Record | str | Sequence[int | str] | np.ndarray


@dataclasses.dataclass(frozen=True)
class Preferences:
    """How often a model gives the good utterance of a pair the higher score. A tie counts as half right."""

    accuracy: float
    """By the mean log-probability of the scored units."""
    accuracy_by_total: float
    """By their sum."""
    means: Float[np.ndarray, "pair 2"] = dataclasses.field(repr=False)
    """The good utterance's score, then the bad one's."""
    totals: Float[np.ndarray, "pair 2"] = dataclasses.field(repr=False)


def score_pairs(
    model: "DialogueModel",
    pairs: Sequence[Record | Sequence[Utterance]],
    silence: int | str | None = None,
    places: Sequence[str] = (),
) -> Preferences:
    """Scores minimal pairs, and reports how often the model prefers the good utterance.

    A pair is (good, bad), or a dict with those keys. Each is a dialogue, or the units of the first channel.
    Other channels then hold the unit `silence`, by default the commonest silent one, and are not scored.
    A model with no probability of staying on a unit is scored only on edges: its other predictions mean nothing.
    """
    dialogues, scored, loss = [], [], model.config.loss
    scores_every_frame = loss.predicts_stops or "next" in loss.target_weights
    for number, pair in enumerate(pairs):
        place = places[number] if places else f"Pair {number + 1}"
        sides = dict(zip(SIDES, pair, strict=True)) if isinstance(pair, tuple | list) and len(pair) == 2 else pair
        if not isinstance(sides, Mapping) or not sides.keys() >= set(SIDES):
            raise UserError(f"{place}: expected the two keys good and bad.")
        for side in SIDES:
            given = sides[side]
            dialogue = (
                given if isinstance(given, Mapping) else _alone(model, channel_symbols(sides, side, place), silence)
            )
            if not (ids := model.tokenizer.encode(dialogue, f"{place}, {side}", allow_free=False)).size:
                raise UserError(f"{place}: {side} has no units.")
            mask = (np.diff(ids, prepend=-1) != 0) | scores_every_frame
            mask[len(mask) if dialogue is given else 1 :] = False
            dialogues.append(dialogue)
            scored.append(mask)
    if not dialogues:
        raise UserError("There are no pairs to score.")
    frames = (np.array(list(report["frame_log_probabilities"].values())) for report in model.score(dialogues))
    totals = np.reshape([values[mask].sum() for values, mask in zip(frames, scored, strict=True)], (-1, 2))
    means = totals / np.reshape([mask.sum() for mask in scored], (-1, 2))
    by_mean, by_total = (float(np.mean(np.sign(x[:, 0] - x[:, 1]) + 1) / 2) for x in (means, totals))
    return Preferences(by_mean, by_total, means, totals)


def _alone(model: "DialogueModel", symbols: list[str], silence: int | str | None) -> dict[str, list[str]]:
    first, *others = model.channels
    if others and silence is None and (silence := model.commonest_silence(others[0])) is None:
        raise UserError("It is not known which unit is silence, for the other channel. Name one with silence.")
    return {first: symbols} | {channel: [str(silence)] * len(symbols) for channel in others}
