"""A run's record: metrics.jsonl and TensorBoard."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from etils import epath

from unitjax.options import flatten
from unitjax.outputs import replacing
from unitjax.training.checkpoints import is_remote

_FLUSH_SECONDS = 30


class MetricsLog(contextlib.AbstractContextManager["MetricsLog"]):
    """Starts by dropping what a killed run wrote after its last checkpoint, so that each step stands once."""

    def __init__(self, run: epath.Path, step: int):
        # Slow to import. Its usual writer has a thread that dies on a full disk and leaves the caller waiting.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._path = run / "metrics.jsonl"
        old = self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        self._lines = [line for line in old if line.endswith("}\n") and json.loads(line)["step"] <= step]
        self._rewrite()
        (run / "tensorboard").mkdir(exist_ok=True)
        self._board, self._event = EventsWriter(str(run / "tensorboard/events")), Event
        restart = SessionLog(status=SessionLog.START)  # tells TensorBoard to forget the later steps too
        self._board.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))
        self._flushed = time.monotonic()

    def write(self, step: int, values: dict[str, Any]) -> None:
        line = json.dumps({"step": step, **values}) + "\n"
        scalars = [{"tag": name.replace(".", "/"), "simple_value": value} for name, value in flatten(values).items()]
        self._board.write_event(self._event(wall_time=time.time(), step=step, summary={"value": scalars}))
        if is_remote(self._path):
            self._lines.append(line)
        else:
            with self._path.open("a") as file:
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
        # An object store cannot append or rename, but it replaces an object whole or not at all.
        whole = contextlib.nullcontext(self._path) if is_remote(self._path) else replacing(Path(self._path))
        with whole as path:
            path.write_text("".join(self._lines), encoding="utf-8")
