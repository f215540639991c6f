"""A run's record: metrics.jsonl, TensorBoard and, if it is asked for, Weights & Biases."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from unitjax.core.errors import UserError, optional
from unitjax.core.files import JsonObject
from unitjax.core.options import flatten
from unitjax.core.outputs import replacing
from unitjax.training.checkpoints import is_remote

Callback = Callable[[int, JsonObject], object]  # takes a step, and the values of its line in metrics.jsonl

FILE = "metrics.jsonl"
_FLUSH_SECONDS = 30
# What tells a training line and a validation line from the lines of another program.
_KINDS = (
    {"step", "seconds", "loss", "grad_norm", "lr", "frames_per_second"},
    {"step", "seconds", "valid_loss", "valid_frames"},
)
_OPENING = b'{"step": '
# A power cut leaves NUL bytes for the blocks that were not written, and after them the end of a line or a whole one.
_HOLE = re.compile(rb'\0{4,}(?:(?!\{"step": )[^\n\0]*)?')


def check_replaceable(run: epath.Path) -> None:
    """Refuses to start a new log over a file that no trainer wrote."""
    if None in map(_step_of, _read_lines(run / FILE)):
        raise UserError(
            f"{run / FILE} has lines that unitjax did not write, and a new run would replace it. "
            "Move the file, or choose another --workdir."
        )


def read_log(run: epath.Path) -> list[JsonObject]:
    """The lines that a trainer wrote."""
    return [json.loads(line) for line in _read_lines(run / FILE) if _step_of(line) is not None]


def _read_lines(path: epath.Path) -> list[bytes]:
    """The lines of a log, without what a crash left of unfinished ones."""
    lines = []
    for stretch in _HOLE.split(path.read_bytes()) if path.exists() else []:
        *whole, last = (line.strip(b"\0") for line in stretch.split(b"\n"))
        is_cut = _OPENING.startswith(last[: len(_OPENING)]) and _parse(last) is None
        lines += whole if is_cut else [*whole, last]
    return [line + b"\n" for line in lines if line.strip()]


def _step_of(line: bytes) -> int | None:
    """The step of a line that a trainer wrote, or None for any other."""
    record = _parse(line)
    ours = isinstance(record, dict) and any(keys <= record.keys() for keys in _KINDS)
    return record["step"] if ours and isinstance(record["step"], int) else None


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


class MetricsLog(contextlib.AbstractContextManager["MetricsLog"]):
    """Writes a run's figures.

    It starts by dropping what a killed run wrote after its last checkpoint, so that each step stands once.
    Lines that someone else added stay.
    """

    def __init__(self, run: epath.Path, step: int):
        # Slow to import. Its usual writer has a thread that dies on a full disk and leaves the caller waiting.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._path = run / FILE
        self._lines = [line for line in _read_lines(self._path) if (_step_of(line) or 0) <= step]
        self._rewrite()
        (run / "tensorboard").mkdir(exist_ok=True)
        self._board, self._event = EventsWriter(str(run / "tensorboard/events")), Event
        restart = SessionLog(status=SessionLog.START)  # tells TensorBoard to forget the later steps too
        self._board.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))
        self._flushed = time.monotonic()

    def write(self, step: int, values: JsonObject) -> None:
        line = json.dumps({"step": step, **values}).encode() + b"\n"
        scalars = [{"tag": name.replace(".", "/"), "simple_value": value} for name, value in flatten(values).items()]
        self._board.write_event(self._event(wall_time=time.time(), step=step, summary={"value": scalars}))
        if is_remote(self._path):
            self._lines.append(line)
        else:
            with self._path.open("ab") as file:
                file.write(line)
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if is_remote(self._path):
            self._rewrite()
        self._board.flush()
        self._flushed = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.flush()
        self._board.close()

    def _rewrite(self) -> None:
        write_whole(self._path, b"".join(self._lines))


def write_whole(path: epath.Path, content: bytes) -> None:
    """Replaces a run's file whole or not at all. An object store, which cannot append or rename, does so by itself."""
    with contextlib.nullcontext(path) if is_remote(path) else replacing(Path(path)) as scratch:
        scratch.write_bytes(content)


@contextlib.contextmanager
def sending_to_wandb(project: str, run: epath.Path, description: JsonObject) -> Iterator[Callback]:
    """Yields a callback that logs to Weights & Biases. A resumed run goes on in the same run there."""
    wandb = optional("wandb", "wandb")
    place = {} if is_remote(run) else {"dir": str(run)}
    try:
        remote = wandb.init(project=project, name=run.name, id=description["id"], resume="allow", **place)
    except wandb.Error as error:
        raise UserError(f"Weights & Biases: {error} Run wandb login, or set WANDB_MODE=offline.") from None
    with remote:
        remote.config.update(description["config"], allow_val_change=True)
        remote.define_metric("*", step_metric="step")  # its own count of steps cannot go back to a checkpoint
        yield lambda step, values: remote.log({"step": step, **flatten(values)})
