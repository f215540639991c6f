"""Models on the Hugging Face hub, and the safetensors files that they come in."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from tqdm.auto import tqdm

from unitjax.core.errors import UserError
from unitjax.core.files import refuse_pointer
from unitjax.interop.weights import renamed

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_USUAL_FOLDERS = {"checkpoints", "data", "exp", "models", "out", "output", "outputs", "run", "runs", "tmp", "work"}


def is_hub_name(name: str) -> bool:
    """Whether a name can only be owner/model. It is a local path, perhaps mistyped, if its first part suggests one."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.endswith(".pt"):
        return False
    owner, model = name.split("/")
    if model == "latest" or model.isdecimal():  # a step of a run
        return False
    holders = [path.parent.name for path in Path().glob(f"*/{model}")]
    return not (Path(owner).exists() or owner in _USUAL_FOLDERS or difflib.get_close_matches(owner, holders))


def model_folder(name: str, patterns: Sequence[str] = ("*config.json", WEIGHTS)) -> Path:
    """A local folder, or the one into which the files of a model on the hub are fetched."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if not is_hub_name(name):
        raise UserError(f"{name} does not exist, and is not a Hugging Face name such as kyutai/mimi.")
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_LateBar))
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is not here, and Hugging Face did not give it: {error!s:.200}") from None


class _LateBar(tqdm):
    """A progress bar that shows only for a download that takes a while."""

    def __init__(self, *arguments: Any, **options: Any):
        options.update(delay=2, disable=None, leave=False)
        super().__init__(*arguments, **options)


class SafeTensors(Mapping[str, np.ndarray]):
    """A safetensors file's weights, perhaps renamed by patterns. Each is read only when it is asked for."""

    def __init__(self, path: Path, replacements: Mapping[str, str] | None = None):
        refuse_pointer(path)
        try:
            self._file = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None
        self._names = {renamed(name, replacements or {}): name for name in self._file.offset_keys()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._file.get_tensor(self._names[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
