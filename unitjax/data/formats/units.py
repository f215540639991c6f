"""What a corpus's units mean. It is kept beside them in units.json, then in checkpoints and in generated records."""

import base64
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import read_json
from unitjax.core.options import Count, EncoderWindow, Natural, Positive, options
from unitjax.core.outputs import replacing
from unitjax.data.formats.audio import read_array

FILE, CENTROIDS, ASSET = "units.json", "centroids.npy", "unit_identity"
RECORD_KEY = "about_units"  # it must not start with "unit", as the channels do
FRAME_RATE = 50.0  # of units that do not state theirs

_IDENTITY = {
    "layer": "layer",
    "encoder_digest": "encoder",  # of its layer too
    "centroids_digest": "centroids",
    "window": "window",
    "frame_rate": "frame rate",
}


@options
class Units:
    """None stands for what is not known, which agrees with anything."""

    encoder: str | None = None
    encoder_digest: str | None = None
    layer: Count | None = None
    window: EncoderWindow | None = None
    clusters: Count | None = None
    centroids_digest: str | None = None
    frame_rate: Positive | None = None
    silent_units: tuple[Natural, ...] | None = None
    side_channels: tuple[str, ...] | None = None  # those that are no speakers; () says that all are speakers
    centroids: str | None = dataclasses.field(default=None, repr=False)  # float32, in base 64

    @classmethod
    def in_folder(cls, folder: Path) -> "Units":
        if not (folder / FILE).is_file():
            return cls()
        units = cls._parse(read_json(folder / FILE), folder / FILE)
        if not (folder / CENTROIDS).is_file():
            return units
        stored = cls.of_centroids(read_array(folder / CENTROIDS, folder / CENTROIDS), folder / CENTROIDS)
        return units.joined(stored, folder / FILE, folder / CENTROIDS)

    @classmethod
    def of_centroids(cls, centroids: np.ndarray, origin: object) -> "Units":
        if centroids.ndim != 2 or not centroids.size or not np.isfinite(centroids).all():
            raise UserError(f"{origin} must hold a row of finite numbers for each unit.")
        content = base64.b64encode(centroids.astype("<f4").tobytes()).decode()
        return cls(clusters=len(centroids), centroids_digest=digest(centroids), centroids=content)

    @classmethod
    def of_assets(cls, assets: Mapping[str, Any]) -> "Units":
        return cls(**assets.get(ASSET, {}))

    @classmethod
    def of_fairseq(cls, checkpoint: Path, data: Path | None) -> "Units":
        """fairseq's files record nothing, so a units.json counts wherever their dictionaries are looked for."""
        return cls.in_folder(checkpoint.parent).completed(cls.in_folder(data) if data else cls())

    @classmethod
    def of_record(cls, record: Any, place: object = "The record") -> "Units":
        """The identity that `record_entry` put into a record. Nothing is known of any other record, or of an array."""
        values = record.get(RECORD_KEY) if isinstance(record, Mapping) else None
        return cls() if values is None else cls._parse(values, f"{place}, {RECORD_KEY}")

    @classmethod
    def _parse(cls, values: Any, origin: object) -> "Units":
        if not isinstance(values, Mapping):
            raise UserError(f'{origin}: expected an object such as {{"frame_rate": 50}}.')
        try:
            return cls(**{str(name): value for name, value in values.items()})
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None

    @classmethod
    def agreed(cls, known: Sequence[tuple[object, "Units"]]) -> "Units":
        """All that several named sources know, unless they differ. The first decides silence and side channels."""
        for (ours, first), (theirs, second) in itertools.combinations(known, 2):
            first.check(second, ours, theirs)
        return cls(**{name: value for _, units in reversed(known) for name, value in units.known().items()})

    @classmethod
    def for_training(cls, folders: Sequence[Path], inherited: Mapping[str, Any] | None, origin: object) -> "Units":
        """What the data folders know, and the `inherited` assets of the weights so far. They must agree."""
        known: list[tuple[object, Units]] = [(folder, cls.in_folder(folder)) for folder in folders]
        return cls.agreed([*known, (origin, cls.of_assets(inherited or {}))])

    def assets(self) -> dict[str, Any]:
        return {ASSET: self.known()} if self.known() else {}

    def record_entry(self) -> dict[str, Any]:
        """The key that a generated record gains, if anything is known. The centroids' digest stands for them."""
        values = {name: value for name, value in self.known().items() if name != "centroids"}
        return {RECORD_KEY: values} if values else {}

    def known(self) -> dict[str, Any]:
        """The fields that are known, as JSON holds them."""
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {name: list(x) if isinstance(x, tuple) else x for name, x in values if x is not None}

    def centroid_array(self) -> np.ndarray | None:
        if self.centroids is None or self.clusters is None:
            return None
        return np.frombuffer(base64.b64decode(self.centroids), "<f4").reshape(self.clusters, -1)

    def check(self, other: "Units", ours: object, theirs: object) -> None:
        """Refuses different units. `ours` and `theirs` say whose they are."""
        for name, what in _IDENTITY.items():
            first, second = getattr(self, name), getattr(other, name)
            if None not in (first, second) and first != second:
                if what == "encoder":
                    first, second = f"{self.encoder} {first}", f"{other.encoder} {second}"
                raise UserError(
                    f"{ours} and {theirs} have other units: they differ in {what} ({first} against {second})."
                )

    def joined(self, other: "Units", ours: object, theirs: object) -> "Units":
        return Units.agreed([(ours, self), (theirs, other)])

    def completed(self, other: "Units") -> "Units":
        """These units with what `other` adds, or alone if `other` describes different ones."""
        try:
            return self.joined(other, "", "")
        except UserError:
            return self

    def write(self, folder: Path) -> None:
        if (centroids := self.centroid_array()) is not None:
            with replacing(folder / CENTROIDS) as scratch, scratch.open("wb") as file:
                np.save(file, centroids)
        if values := self.record_entry().get(RECORD_KEY):
            with replacing(folder / FILE) as scratch:
                scratch.write_text(json.dumps(values) + "\n", encoding="utf-8")


def digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in arrays)).hexdigest()[:16]
