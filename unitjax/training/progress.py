"""Turns the updates' statistics into log lines and a progress bar, one update behind the devices."""

import logging
import math
import time
from collections.abc import Sequence

import jax
from tqdm.auto import tqdm

from unitjax.core.errors import UserError
from unitjax.models.losses import Metrics, Stats
from unitjax.training.metrics import Callback
from unitjax.training.step import Objective, add_up

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, objective: Objective, listeners: Sequence[Callback], bar: tqdm, started: float):
        """Only one host has `listeners`. `started` is when the run would have begun had it never stopped."""
        self._objective, self._listeners, self._bar, self._started = objective, listeners, bar, started
        self._pending: list[Stats] = []
        self._step, self._line_due, self._since = 0, False, time.monotonic()

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def add(self, step: int, stats: Stats, *, line_due: bool) -> None:
        """Takes an update that was just started, and waits for the one before, which keeps the queue short."""
        self.catch_up()
        self._pending.append(stats)
        self._step, self._line_due = step, line_due

    def catch_up(self) -> None:
        if not self._pending:
            return
        jax.block_until_ready(self._pending[-1])
        self._bar.update(self._step - self._bar.n)
        if self._line_due:
            updates, self._pending = jax.device_get(self._pending), []
            for step, stats in enumerate(updates, self._step + 1 - len(updates)):
                check_finite(step, stats["loss"] + stats["grad_norm"], "loss or its gradient")
            self._training_line(updates)

    def validation(self, metrics: Metrics) -> None:
        self._write({f"valid_{name}": value for name, value in metrics.items()})
        log.info("step %d  validation  %s", self._step, summary(metrics))
        for name, own in metrics.get("splits", {}).items():
            log.info("step %d  %s  %s", self._step, name, summary(own))
        self._since = time.monotonic()

    def _training_line(self, updates: list[Stats]) -> None:
        total, now = add_up(updates), time.monotonic()
        metrics = self._objective.metrics(total["sums"], total["counts"])
        speed = metrics["frames"] / (now - self._since)
        self._since = now
        line = {name: float(total[name]) / len(updates) for name in ("loss", "grad_norm")}
        line |= {"lr": float(updates[-1]["lr"]), "frames_per_second": round(speed, 1)}
        self._write(line | {name: value for name, value in metrics.items() if not isinstance(value, dict)})
        text = f"loss {line['loss']:.3f}, {speed:,.0f} frames/s"
        self._bar.set_postfix_str(text)
        if self._bar.disable:
            log.info("step %d  %s", self._step, text)

    def _write(self, values: Metrics) -> None:
        line = values | {"seconds": self.seconds}
        for listener in self._listeners:
            listener(self._step, dict(line))


def check_finite(step: int, value: float, what: str) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"The {what} is not finite at step {step}. Training has stopped, and nothing was saved after "
            "the last good checkpoint. Try a lower optimizer.lr or more optimizer.warmup_updates."
        )


def summary(metrics: Metrics) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, float))
