"""A run's folder: who may write to it, and whether a config may go on from what is there."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Collection
from typing import Any

import filelock
import jax

from unitjax.errors import UserError
from unitjax.options import flatten
from unitjax.training import checkpoints

log = logging.getLogger(__name__)


class Run(contextlib.AbstractContextManager["Run"]):
    def __init__(self, workdir: str | os.PathLike[str]):
        self.path = checkpoints.locate(workdir)
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = None
        if jax.process_index() == 0 and not checkpoints.is_remote(self.path):
            self._lock = filelock.FileLock(self.path / ".lock")
        try:
            if self._lock:
                self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another trainer is running in {self.path}.") from None
        steps = checkpoints.saved_steps(self.path / checkpoints.FOLDER)
        self.step = int(steps[-1].name) if steps else 0
        try:
            self.saved = checkpoints.read_manifest(steps[-1]) if steps else None
        except UserError:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if self._lock:
            self._lock.release()

    def check_config(self, config: Any, may_change: Collection[str]) -> None:
        """Announces changes to the options or groups in `may_change`, and refuses any other."""
        if self.saved is None:
            return
        if self.saved["task"] != config.task:
            self.refuse(f"it trained the {self.saved['task']} task")
        before, now = (flatten(as_json(each)) for each in (type(config)(**self.saved["config"]), config))
        changes = {
            name: f"{name} from {before[name]} to {value}" for name, value in now.items() if value != before[name]
        }
        refused = [text for name, text in changes.items() if not {name, name.partition(".")[0]} & set(may_change)]
        if refused:
            self.refuse(f"the config changes {', '.join(refused)}")
        for text in changes.values():
            log.warning("Resuming with a change of %s.", text)

    def refuse(self, reason: str) -> None:
        raise UserError(
            f"Cannot resume {self.path}: {reason}. Undo the change, or start a new run with another --workdir "
            "(train.finetune_from_model keeps the weights)."
        )


def as_json(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))
