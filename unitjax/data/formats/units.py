"""Which encoder and centroids made a corpus's units. units.json, checkpoints and generated records store this."""

import base64
import dataclasses
import hashlib
import io
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from unitjax.core.errors import UserError
from unitjax.core.files import Json, JsonObject, read_json
from unitjax.core.options import Count, EncoderWindow, Natural, Positive, options
from unitjax.core.outputs import replacing
from unitjax.data.formats.audio import read_array

FILE, CENTROIDS, ASSET = "units.json", "centroids.npy", "unit_identity"
RECORD_KEY = "about_units"  # it must not start with "unit", as the channels do
FRAME_RATE = 50.0  # of units that do not state theirs

_IDENTITY = {
    "layer": "layer",
    "encoder_digest": "encoder",  # the digest covers the layer too
    "centroids_digest": "centroids",
    "window": "window",
    "frame_rate": "frame rate",
}


@options
class Units:
    """The origin and meaning of a set of units. A field that is not known is None, and is never a mismatch."""

    encoder: str | None = None
    encoder_digest: str | None = None
    layer: Count | None = None
    window: EncoderWindow | None = None
    clusters: Count | None = None
    centroids_digest: str | None = None
    frame_rate: Positive | None = None
    silent_units: tuple[Natural, ...] | None = None
    side_channels: tuple[str, ...] | None = None  # such as pitch; () says that every channel is a speaker
    centroids: str | None = dataclasses.field(default=None, repr=False)  # float32, in base 64

    @classmethod
    def in_folder(cls, folder: Path) -> "Units":
        """Reads a folder's units.json and centroids.npy. Without units.json, nothing is known."""
        if not (folder / FILE).is_file():
            return cls()
        units = cls._parse(read_json(folder / FILE), folder / FILE)
        if not (folder / CENTROIDS).is_file():
            return units
        stored = cls.of_centroids(read_array(folder / CENTROIDS, folder / CENTROIDS), folder / CENTROIDS)
        return units.joined(stored, folder / FILE, folder / CENTROIDS)

    @classmethod
    def of_centroids(cls, centroids: Float[np.ndarray, "K D"], origin: object) -> "Units":
        if centroids.ndim != 2 or not centroids.size or not np.isfinite(centroids).all():
            raise UserError(f"{origin} must hold a row of finite numbers for each unit.")
        content = base64.b64encode(centroids.astype("<f4").tobytes()).decode()
        return cls(clusters=len(centroids), centroids_digest=digest(centroids), centroids=content)

    @classmethod
    def of_assets(cls, assets: Mapping[str, Json]) -> "Units":
        return cls(**assets.get(ASSET, {}))

    @classmethod
    def of_fairseq(cls, checkpoint: Path, data: Path | None) -> "Units":
        """Reads units.json beside a fairseq checkpoint and in `data`, since fairseq's own files record nothing."""
        return cls.in_folder(checkpoint.parent).completed(cls.in_folder(data) if data else cls())

    @classmethod
    def of_record(cls, record: object, place: object = "The record") -> "Units":
        """Reads what `record_entry` put into a record. Of any other record, or of an array, nothing is known."""
        values = record.get(RECORD_KEY) if isinstance(record, Mapping) else None
        return cls() if values is None else cls._parse(values, f"{place}, {RECORD_KEY}")

    @classmethod
    def _parse(cls, values: object, origin: object) -> "Units":
        if not isinstance(values, Mapping):
            raise UserError(f'{origin}: expected an object such as {{"frame_rate": 50}}.')
        try:
            return cls(**{str(name): value for name, value in values.items()})
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None

    @classmethod
    def agreed(cls, known: Sequence[tuple[object, "Units"]]) -> "Units":
        """Merges named descriptions, and refuses any that conflict. The first decides silence and side channels."""
        for (ours, first), (theirs, second) in itertools.combinations(known, 2):
            first.check(second, ours, theirs)
        return cls(**{name: value for _, units in reversed(known) for name, value in units.known().items()})

    @classmethod
    def for_training(cls, folders: Sequence[Path], inherited: Mapping[str, Json] | None, origin: object) -> "Units":
        """Merges the data folders' descriptions with that in the `inherited` assets of the initial weights."""
        known: list[tuple[object, Units]] = [(folder, cls.in_folder(folder)) for folder in folders]
        return cls.agreed([*known, (origin, cls.of_assets(inherited or {}))])

    def assets(self) -> JsonObject:
        return {ASSET: self.known()} if self.known() else {}

    def record_entry(self) -> JsonObject:
        """The entry to add to a generated record, if anything is known. It has only the digest of the centroids."""
        values = {name: value for name, value in self.known().items() if name != "centroids"}
        return {RECORD_KEY: values} if values else {}

    def known(self) -> JsonObject:
        """The fields that are known, as JSON holds them."""
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {name: list(x) if isinstance(x, tuple) else x for name, x in values if x is not None}

    def centroid_array(self) -> Float[np.ndarray, "K D"] | None:
        if self.centroids is None or self.clusters is None:
            return None
        return np.frombuffer(base64.b64decode(self.centroids), "<f4").reshape(self.clusters, -1)

    def check(self, other: "Units", ours: object, theirs: object) -> None:
        """Raises a `UserError` if the two describe different units. `ours` and `theirs` name them in the message."""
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

    def files(self) -> dict[str, bytes]:
        """The content of the files that describe these units in a folder, by name."""
        files = {}
        if (centroids := self.centroid_array()) is not None:
            np.save(saved := io.BytesIO(), centroids)
            files[CENTROIDS] = saved.getvalue()
        if values := self.record_entry().get(RECORD_KEY):
            files[FILE] = json.dumps(values).encode() + b"\n"
        return files

    def write(self, folder: Path) -> None:
        for name, content in self.files().items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)


def digest(*arrays: Float[np.ndarray, "..."]) -> str:
    return hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in arrays)).hexdigest()[:16]
