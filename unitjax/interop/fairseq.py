"""What all fairseq checkpoints share: where their settings, weights and dictionaries are."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import in_any_case
from unitjax.data.formats.dictionary import Dictionary
from unitjax.interop import names
from unitjax.interop.inert import Unpickled, plain
from unitjax.interop.links import Link
from unitjax.interop.torch_file import TorchFile
from unitjax.interop.weights import NumpyParams, Weights, renamed

log = logging.getLogger(__name__)

Languages = tuple[str | None, str | None]  # the source and the target, where they are known

_BOOKKEEPING = ("version", "_float_tensor")

_OLD_NAMES = {
    r"^(encoder\.layers\.\d+|decoder\.layers\.\d+)\.layer_norms\.0": r"\1.self_attn_layer_norm",
    r"^(encoder\.layers\.\d+)\.layer_norms\.1": r"\1.final_layer_norm",
    r"^(decoder\.layers\.\d+)\.layer_norms\.1": r"\1.encoder_attn_layer_norm",
    r"^(decoder\.layers\.\d+)\.layer_norms\.2": r"\1.final_layer_norm",
    r"^decoder\.embed_out$": "decoder.output_projection.weight",
}


class FairseqCheckpoint(Weights):
    """The weights, settings and names in a .pt file."""

    def __init__(self, path: Path, given_languages: Languages = (None, None)):
        """`given_languages` are the user's word on a translation model that does not record its direction."""
        self.given_languages = given_languages
        file = TorchFile(path)
        root = plain(file.root)
        state = plain(root.get("model")) if isinstance(root, dict) else None
        if not isinstance(state, dict):
            raise UserError(f"{path} is not a fairseq checkpoint: it has no 'model'.")
        super().__init__(path, _current_names(file.arrays(state, skip=_BOOKKEEPING)))

        # Hydra's groups and older flat arguments become one table; the task has the last word on its options.
        groups, flat = _table(root.get("cfg")), _table(root.get("args"))
        model, criterion, task = (_table(groups.get(name)) for name in ("model", "criterion", "task"))
        self.settings: dict[str, Unpickled] = {}
        for name, value in (item for part in (flat, model, criterion, task) for item in part.items()):
            if _is_set(value):
                self.settings[name] = value
            elif name in ("encoder", "decoder"):
                self.settings |= {f"{name}_{key}": x for key, x in _table(value).items() if isinstance(x, int | float)}
        self.architectures = {str(x) for x in (model.get("_name"), self.settings.get("arch")) if _is_set(x)}
        self._tasks = {str(x) for x in (task.get("_name"), self.settings.get("task")) if _is_set(x)}
        speakers = {name: row for name, row in _table((model or flat).get("speaker_to_id")).items() if _is_set(row)}
        self.speakers = [str(name) for name in speakers]  # fairseq numbers them in this order

    def task(self) -> str:
        """Which of our tasks the model is for."""
        return names.our_task(self.architectures, self._tasks, self.path)

    def require(self, *options: str) -> None:
        """Refuses a file without options that the weights cannot settle."""
        for name in options:
            if name not in self.settings:
                raise UserError(f"{self.path} does not record {name}, and its weights do not show it.")

    def refuse(self, *options: str) -> None:
        """Refuses a file that was trained with any of these options."""
        for name in filter(self.settings.get, options):
            raise UserError(f"{self.path} was trained with {name}, which is not supported.")

    def read_all(self, table: Iterable[Link]) -> NumpyParams:
        """Our parameters, which must use up the file's weights."""
        params = self.read(table)
        self.check_all_taken()
        return params

    def folders(self, data: Path | None) -> list[Path]:
        """Where to look for the files that it was trained with. Its own folder is the surest, so comes first."""
        return list(dict.fromkeys([self.path.parent, *([data] if data else [])]))

    def locate(self, name: str, data: Path | None) -> Path:
        """The path of a file that the checkpoint was trained with, such as a dictionary."""
        folders = self.folders(data)
        for path in (in_any_case(folder / each) for folder in folders for each in (name, Path(name).name)):
            if path and path.is_file():
                return path
        raise UserError(
            f"{self.path} needs its {Path(name).name}, which is not in {' or '.join(map(str, folders))}. "
            "Put it beside the checkpoint, or name its folder with --data."
        )

    def find(self, name: str, data: Path | None) -> Path:
        """Locates a file that will be used, and says which one it is."""
        path = self.locate(name, data)
        log.info("Using %s", path)
        return path

    def dictionary(self, name: str, data: Path | None, table: str) -> Dictionary:
        path = self.find(name, data)
        return self.check_size(Dictionary.load(path), path, table)

    def check_size(self, dictionary: Dictionary, origin: object, table: str) -> Dictionary:
        if len(dictionary) != self.shape(table, 0):
            raise UserError(
                f"{origin} has {len(dictionary)} symbols, but {self.path} was trained with "
                f"{self.shape(table, 0)}. Put its own dictionaries beside it."
            )
        return dictionary


def _table(node: Unpickled) -> dict[Unpickled, Unpickled]:
    """A pickled namespace or mapping as a dict of plain values. Anything else is empty."""
    content = plain(node)
    return {name: plain(value) for name, value in content.items()} if isinstance(content, dict) else {}


def _is_set(value: Unpickled) -> bool:
    """Whether it is a plain value, as opposed to nothing, a group, or Hydra's reference to another option."""
    return isinstance(value, str | int | float) and not str(value).startswith(("${", "???"))


def _current_names(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Updates the weights of models from before 2020, which number their norms and fuse attention's projections."""
    current: dict[str, np.ndarray] = {}
    for name, value in weights.items():
        name = renamed(name, _OLD_NAMES)
        if ".in_proj_" in name and value.ndim:
            parts = zip("qkv", np.array_split(value, 3), strict=True)
            current |= {name.replace(".in_proj_", f".{part}_proj."): piece for part, piece in parts}
        else:
            current[name] = value
    return current
