"""A run's record: metrics.jsonl and TensorBoard."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from etils import epath

from unitjax.files import replacing
from unitjax.options import flatten
from unitjax.training.checkpoints import is_remote

_UPLOAD_SECONDS = 60


class MetricsLog(contextlib.AbstractContextManager["MetricsLog"]):
    """Starts by dropping what a killed run wrote after its last checkpoint, so that each step stands once."""

    def __init__(self, run: epath.Path, step: int):
        import tensorboardX  # slow to import, and only training needs it

        self._path = run / "metrics.jsonl"
        old = self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        self._lines = [line for line in old if line.endswith("}\n") and json.loads(line)["step"] <= step]
        self._rewrite()
        self._board = tensorboardX.SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, values: dict[str, Any]) -> None:
        line = json.dumps({"step": step, **values}) + "\n"
        if is_remote(self._path):
            self._lines.append(line)
            if time.monotonic() - self._written > _UPLOAD_SECONDS:
                self._rewrite()
        else:
            with self._path.open("a") as file:
                file.write(line)
        for name, value in flatten(values).items():
            self._board.add_scalar(name.replace(".", "/"), value, step)

    def flush(self) -> None:
        if is_remote(self._path):
            self._rewrite()
        self._board.flush()

    def __exit__(self, *error: object) -> None:
        self.flush()
        self._board.close()

    def _rewrite(self) -> None:
        # An object store cannot append or rename, but it replaces an object whole or not at all.
        whole = contextlib.nullcontext(self._path) if is_remote(self._path) else replacing(Path(self._path))
        with whole as path:
            path.write_text("".join(self._lines), encoding="utf-8")
        self._written = time.monotonic()
