"""run.json, which says in plain text what a run is and what it ran on, and the table that compares runs."""

import json
import os
import platform
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib import metadata

import jax
from etils import epath

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject, PathLike
from unitjax.core.options import flatten
from unitjax.training import checkpoints, metrics

FILE = "run.json"
_KEYS = {"id", "task", "config", "starts"}
_LIBRARIES = ("unitjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def read(run: epath.Path) -> JsonObject | None:
    """A run's description, if it has one. Another program's file of that name is refused."""
    if not (path := run / FILE).exists():
        return None
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or not content.keys() >= _KEYS:
        raise UserError(f"{path} is not as unitjax wrote it. Move the file, or choose another --workdir.")
    return content


def write(run: epath.Path, step: int, manifest: JsonObject) -> JsonObject:
    """Records the present config, and adds this start to those that led up to `step`."""
    earlier = (read(run) if step else None) or {"id": secrets.token_hex(8), "starts": []}
    versions = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    start = {
        "step": step,
        "versions": {"python": platform.python_version(), **versions},
        "devices": Counter(device.device_kind for device in jax.devices()),
        "hosts": jax.process_count(),
    }
    starts = [*(each for each in earlier["starts"] if each["step"] < step), start]
    content = {"id": earlier["id"], "task": manifest["task"], "config": manifest["config"], "starts": starts}
    metrics.write_whole(run / FILE, json.dumps(content, indent=2).encode() + b"\n")
    return content


def compare_runs(workdirs: Iterable[PathLike]) -> list[JsonObject]:
    """The metrics of several runs as rows for `pandas.DataFrame`, with one row for each run and logged step.

    Each row also has the "run", and those of its options, such as "optimizer.lr", in which the runs differ.
    """
    if isinstance(workdirs, str | os.PathLike):
        raise UserError("Pass a list of workdirs, also for a single one.")
    runs = {os.fspath(workdir): checkpoints.locate(workdir) for workdir in workdirs}
    options = {name: _options(path) for name, path in runs.items()}
    names = dict.fromkeys(name for own in options.values() for name in own)
    differing = [name for name in names if len({json.dumps(own.get(name)) for own in options.values()}) > 1]
    rows = []
    for run, path in runs.items():
        # Lists become tuples, by which pandas can group.
        own = {name: tuple(x) if isinstance(x := options[run].get(name), list) else x for name in differing}
        by_step = defaultdict[int, JsonObject](dict)
        for line in metrics.read_log(path):
            by_step[line["step"]] |= flatten(line)
        rows += [{"run": run} | own | values for values in by_step.values()]
    return rows


def _options(run: epath.Path) -> JsonObject:
    steps = checkpoints.saved_steps(run)
    if not (known := read(run) or (steps and checkpoints.read_manifest(steps[-1]))):
        raise UserError(f"{run} is not the workdir of a run.")
    return {"task": known["task"], **flatten(known["config"])}
