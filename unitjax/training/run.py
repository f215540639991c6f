"""A run's folder: who may write to it, and whether a config may go on from what is there."""

import contextlib
import dataclasses
import json
import logging
import secrets
import shutil
import zlib
from collections.abc import Collection
from typing import Any

import jax

from unitjax.backend.sharding import from_every_host
from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject, PathLike
from unitjax.core.options import flatten
from unitjax.core.outputs import locked
from unitjax.training import checkpoints, description, metrics

log = logging.getLogger(__name__)

_LOCK = ".lock"


class Run(contextlib.AbstractContextManager["Run"]):
    """A workdir, held for one trainer. It is refused where training would replace or hide what others wrote."""

    def __init__(self, workdir: PathLike):
        self.path = checkpoints.locate(workdir)
        new = not self.path.exists()
        if not new and not self.path.is_dir():
            raise UserError(
                f"{self.path} is a file, and a workdir is a folder. To train from a checkpoint's weights, "
                "name it in train.finetune_from_model."
            )
        checkpoints.check_apart(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0 and not checkpoints.is_remote(self.path):
                stack.enter_context(locked(self.path / _LOCK, f"Another trainer is running in {self.path}."))
                if new:
                    stack.callback(self._remove_if_unused)
            self._check_shared()
            self.step, self.saved = self._latest_checkpoint()
            description.read(self.path)  # which refuses another program's
            if not self.saved:
                metrics.check_replaceable(self.path)
            self._held = stack.pop_all()

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _latest_checkpoint(self) -> tuple[int, JsonObject | None]:
        """The step to go on from, and its manifest."""
        if not (steps := checkpoints.saved_steps(self.path)):
            return 0, None
        if steps[-1].parent == self.path:  # a run's steps were moved here, and new ones would hide them
            if any(map(checkpoints.saved_by_trainer, steps)):
                raise UserError(f"To resume the steps in {self.path}, move them into {self.path / checkpoints.FOLDER}.")
            return 0, None
        manifest = None if checkpoints.is_shared(steps[-1]) else checkpoints.read_manifest(steps[-1])
        if not checkpoints.saved_by_trainer(steps[-1]):
            raise UserError(f"{steps[-1]} holds only weights, so no run can go on from it. Move it elsewhere.")
        return int(steps[-1].name), manifest

    def _remove_if_unused(self) -> None:
        if self.path.exists() and [path.name for path in self.path.iterdir()] == [_LOCK]:
            shutil.rmtree(self.path, ignore_errors=True)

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

    def check_batches(self, manifest: JsonObject) -> None:
        """Refuses data that is not what the run, or the other hosts, have."""
        if self.saved and self.saved["batches"] != manifest["batches"]:
            self.refuse("the training data, or the frames in an update (data.max_tokens x train.update_freq), changed")
        summary = json.dumps([self.step, manifest["batches"], manifest["assets"]])
        if len(set(from_every_host(zlib.crc32(summary.encode())))) > 1:
            raise UserError("The hosts disagree about the data or the latest checkpoint. Give each the same files.")

    def _check_shared(self) -> None:
        if jax.process_count() == 1:
            return
        token = secrets.randbits(32)
        if jax.process_index() == 0:
            (self.path / f".shared-{token}").write_text("")
        marker = self.path / f".shared-{from_every_host(token)[0]}"
        seen = from_every_host(marker.exists())
        if jax.process_index() == 0:
            marker.unlink()
        if not all(seen):
            raise UserError(f"{self.path} is not shared by all hosts. Use gs://... or a shared file system.")

    def refuse(self, reason: str) -> None:
        raise UserError(
            f"Cannot resume {self.path}: {reason}. Undo the change, or start a new run with another --workdir "
            f"(train.finetune_from_model={self.path / checkpoints.LATEST} keeps the weights)."
        )


def as_json(config: Any) -> JsonObject:
    return json.loads(json.dumps(dataclasses.asdict(config)))
