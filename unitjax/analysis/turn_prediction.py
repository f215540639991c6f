"""Predictions of who speaks next, and the four tests of Voice Activity Projection (arXiv 2205.09812) on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from unitjax.analysis.events import Activity, backchannels, inner_runs, inside_ipus, runs
from unitjax.core.errors import optional
from unitjax.data.batching.targets import TURN_SPANS

TurnPredictions = dict[str, dict[str, Float[np.ndarray, " frames"]]]  # probabilities by speaker, "now" and "future"

TESTS = {
    "shift_or_hold": "Shift or hold",
    "short_or_long": "Short or long",
    "shift_prediction": "Shift prediction",
    "backchannel_prediction": "Backchannel prediction",
}
# In seconds:
_CONTEXT = 3.0  # before a case
_ALONE = 1.0  # one speaker must have, before a silence and after it
_SILENCE = (0.05, 0.25)  # the part of a silence that is asked about, which is at least this long
_ONSET = 0.2
_LEAD = 0.5  # before the end of a turn or the start of a backchannel
_MARGINS = (1.0, 2.0)  # of the other's speech, before and after a place with no backchannel
_HISTORY = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 30, 60)  # the spans that the baseline sees


class Case(NamedTuple):
    """A question about one speaker, asked on each frame from `start` to `end`."""

    test: str
    speaker: int
    start: int
    end: int
    answer: bool  # whether that speaker takes the turn, keeps talking, or gives a backchannel


class Scores(NamedTuple):
    """A test's cases of each answer, and the areas under the ROC curve. Without cases there are none."""

    cases: int
    model: float | None = None
    majority_class: float | None = None
    logistic_regression: float | None = None


def from_log_odds(
    log_odds: Float[np.ndarray, "channels frames spans"], channels: Sequence[str], speakers: Sequence[str]
) -> TurnPredictions:
    probabilities = dict(zip(channels, 0.5 + 0.5 * np.tanh(log_odds / 2), strict=True))
    return {name: dict(zip(TURN_SPANS, probabilities[name].T, strict=True)) for name in speakers}


def score_tests(
    dialogues: Sequence[Activity],
    predictions: Sequence[TurnPredictions],
    training: Sequence[Activity],
    frame_rate: float,
    seed: int = 0,
) -> dict[str, Scores]:
    """Scores predictions for dialogues of two speakers, beside baselines that learn from the `training` ones."""
    dummy, linear_model, metrics = (optional(f"sklearn.{x}", "audio") for x in ("dummy", "linear_model", "metrics"))
    asked, learned = (_balanced_cases(each, frame_rate, seed) for each in (dialogues, training))
    scores = {}
    for test, cases in asked.items():
        if not cases:
            scores[test] = Scores(0)
            continue
        features, answers = _examples(cases, dialogues, frame_rate)
        guesses = [np.concatenate([_confidence(case, predictions[index]) for index, case in cases])]
        if learned[test]:
            examples = _examples(learned[test], training, frame_rate)
            for baseline in (dummy.DummyClassifier(), linear_model.LogisticRegression(max_iter=1000)):
                guesses.append(baseline.fit(*examples).predict_proba(features)[:, 1])
        scores[test] = Scores(len(cases) // 2, *(float(metrics.roc_auc_score(answers, x)) for x in guesses))
    return scores


def find_cases(active: Activity, frame_rate: float) -> list[Case]:
    """All the cases in a dialogue of two speakers."""
    inside = inside_ipus(active, frame_rate)
    turns = _with_pauses_filled(inside)
    cases = [*_around_silences(inside, turns, frame_rate), *_around_backchannels(turns, frame_rate)]
    return [case for case in cases if case.start >= _CONTEXT * frame_rate]


def _frames(seconds: float, frame_rate: float) -> int:
    return max(int(seconds * frame_rate), 1)


def _with_pauses_filled(inside: Activity) -> Activity:
    turns = inside.copy()
    for start, size in zip(*inner_runs(inside.sum(0) == 0), strict=True):
        if (inside[:, start - 1] == inside[:, start + size]).all() and inside[:, start - 1].sum() == 1:
            turns[:, start : start + size] = inside[:, start - 1, None]
    return turns


def _around_silences(inside: Activity, turns: Activity, rate: float) -> Iterator[Case]:
    alone, lead, onset, skipped, least = (_frames(x, rate) for x in (_ALONE, _LEAD, _ONSET, *_SILENCE))
    only = turns & ~turns[::-1]
    for start, size in zip(*inner_runs(inside.sum(0) == 0), strict=True):
        end = start + size
        before, after = only[:, max(start - alone, 0) : start].sum(1), only[:, end : end + alone].sum(1)
        if size < least or before.max() < alone or after.max() < alone:
            continue
        speaker = int(before.argmax())
        listener, shift = 1 - speaker, bool(after.argmax() != speaker)
        yield Case("shift_or_hold", listener, start + skipped, start + max(least, skipped + 1), shift)
        if inside[speaker, start - lead : start].all():
            yield Case("shift_prediction", listener, start - lead, start, shift)
        if shift and inside[listener, end : end + alone].all():
            yield Case("short_or_long", listener, end, end + onset, True)


def _around_backchannels(turns: Activity, rate: float) -> Iterator[Case]:
    lead, onset, before, after = (_frames(x, rate) for x in (_LEAD, _ONSET, *_MARGINS))
    for listener, row in enumerate(turns):
        for start in backchannels(row, rate)[0]:
            yield Case("short_or_long", listener, start, start + onset, False)
            yield Case("backchannel_prediction", listener, start - lead, start, True)
        for start, size in zip(*runs(turns[1 - listener] & ~row), strict=True):
            for at in range(start + before, start + size - after - lead + 1, lead):
                yield Case("backchannel_prediction", listener, at, at + lead, False)


def _balanced_cases(dialogues: Sequence[Activity], rate: float, seed: int) -> dict[str, list[tuple[int, Case]]]:
    """For each test, as many cases of one answer as of the other, each with the index of its dialogue."""
    found = [(index, case) for index, active in enumerate(dialogues) for case in find_cases(active, rate)]
    shuffled, chosen = [found[at] for at in np.random.default_rng(seed).permutation(len(found))], {}
    for test in TESTS:
        yes, no = ([x for x in shuffled if (x[1].test, x[1].answer) == (test, answer)] for answer in (True, False))
        chosen[test] = yes[: len(no)] + no[: len(yes)]
    return chosen


def _confidence(case: Case, predictions: Mapping[str, Mapping[str, np.ndarray]]) -> np.ndarray:
    """How much the predictions favour the answer True, on each frame of a case."""
    span = "now" if case.test in ("shift_or_hold", "backchannel_prediction") else "future"
    speech = np.array([own[span][case.start : case.end] for own in predictions.values()])
    return speech[case.speaker] / (1 if case.test == "backchannel_prediction" else speech.sum(0) + 1e-9)


def _examples(
    cases: Sequence[tuple[int, Case]], dialogues: Sequence[Activity], rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each frame of the cases, both speakers' share of speech in each of the past spans; and the answer."""
    spans = np.array([_frames(seconds, rate) for seconds in _HISTORY])
    so_far = [np.pad(active.cumsum(1, dtype=np.int32), ((0, 0), (1, 0))) for active in dialogues]
    features, answers = [], []
    for index, case in cases:
        speech, times = so_far[index], np.arange(case.start, case.end)[:, None]
        firsts = np.maximum(times - spans, 0)
        shares = (speech[:, times] - speech[:, firsts]) / (times - firsts)
        features.append(np.hstack([shares[case.speaker], shares[1 - case.speaker]]))
        answers.append(np.full(len(times), case.answer))
    return np.concatenate(features), np.concatenate(answers)
