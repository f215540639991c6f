"""Validation during a run: the scores of each split, which step is the best, and when to stop for lack of a better."""

import dataclasses
from collections.abc import Callable, Mapping

from unitjax.core.errors import UserError, suggestion
from unitjax.core.files import JsonObject
from unitjax.core.options import refuse_set
from unitjax.data.batching.pipeline import ReportingExamples, Source
from unitjax.models.losses import Metrics
from unitjax.models.parameters import Params
from unitjax.training.config import TrainConfig
from unitjax.training.preemption import StopRequests
from unitjax.training.step import Evaluator

_MORE_IS_BETTER = ("bleu", "accuracy", "exact")  # how the names of such metrics end


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """The splits to validate on, by name. The first chooses the best checkpoint."""

    sources: Mapping[str, Source]
    decode: Callable[[Params, str], Metrics] | None = None  # gives the scores, such as BLEU, that need decoding


class Validator:
    def __init__(self, held_out: HeldOut, evaluate: Evaluator, config: TrainConfig, saved: JsonObject | None):
        """`saved` is the manifest of the checkpoint that the run goes on from."""
        self._held_out, self._evaluate, self._config = held_out, evaluate, config
        self._metric, maximize = config.best_checkpoint_metric, config.maximize_best_checkpoint_metric
        self._sign = -1 if (self._metric.endswith(_MORE_IS_BETTER) if maximize is None else maximize) else 1
        self._best, self._since_best = (saved or {}).get("patience", (None, 0))
        if not held_out.sources:
            names = "best_checkpoint_metric", "maximize_best_checkpoint_metric", "patience"
            refuse_set(config, names, "has no effect without a split to validate on")

    def check_metric(self, params: Params) -> None:
        """Refuses a name that is no metric's, before any training is spent."""
        if self._metric != "loss" and not self._held_out.decode:
            known = self._evaluate.metric_names(params, next(iter(self._held_out.sources.values())))
            if self._metric not in known:
                raise UserError(f"Validation has no metric {self._metric}. {suggestion(self._metric, known)}")

    def __call__(self, params: Params, stops: StopRequests) -> Metrics:
        """The first split's metrics, with those of any others under "splits", or nothing if the run is stopping."""
        results = {}
        for name, source in self._held_out.sources.items():
            reporting = Source(ReportingExamples(source.examples, stops.note_data_error), source.plan)
            results[name] = self._evaluate(params, reporting, stops.poll)  # a preempted machine has no time for it
            stops.settle()
            if stops.data_failed() or not results[name]:
                return {}
            if self._held_out.decode:
                if not (scores := self._decode(self._held_out.decode, params, name, stops)):
                    return {}
                results[name] = scores | results[name]
        first = results.pop(next(iter(results))) if results else {}
        return first | ({"splits": results} if results else {})

    @staticmethod
    def _decode(decode: Callable[[Params, str], Metrics], params: Params, split: str, stops: StopRequests) -> Metrics:
        """Nothing if the run is stopping. An error stops it too, so that the step is saved before that is raised."""
        try:
            scores = {} if stops.agreed() else decode(params, split)
        except UserError as error:
            scores = {}
            stops.note_data_error(error)
        stops.settle()
        return {} if stops.data_failed() else scores

    def rank(self, metrics: Metrics) -> float:
        """Counts a validation towards the patience, and returns a number that is lowest for the best step."""
        rank = self._sign * metrics[self._metric]
        improved = self._best is None or rank < self._best
        self._best, self._since_best = (rank, 0) if improved else (self._best, self._since_best + 1)
        return rank

    @property
    def out_of_patience(self) -> bool:
        return self._config.patience is not None and self._since_best >= self._config.patience

    def manifest(self) -> JsonObject:
        """What a resumed run needs to go on counting."""
        return {"patience": [self._best, self._since_best]}
