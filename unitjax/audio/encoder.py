"""Audio to features and units, as `unitjax.load_encoder` gives it."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from unitjax.analysis.timeline import Conversation
from unitjax.audio.batches import full_batches, groups_of_size
from unitjax.backend import runtime
from unitjax.backend.plain import Backend
from unitjax.backend.sharding import AcrossRows, device_mesh, local_mesh, place
from unitjax.core.errors import Unreadable, UserError
from unitjax.core.files import PathLike
from unitjax.core.options import Kernel, Precision
from unitjax.data.batching.collate import filled, overlapping, stack
from unitjax.data.batching.plan import Batch, round_up
from unitjax.data.formats import units as unit_files
from unitjax.data.formats.audio import Audio, as_floats, read_array
from unitjax.data.formats.units import Units
from unitjax.data.recordings import Recording, channel_names
from unitjax.interop import kmeans, wav2vec
from unitjax.models.parameters import AbstractModel, Params
from unitjax.models.wav2vec import Wav2Vec, nearest

_WINDOW = 1024  # frames: about 20 s, near what these models train on
_FAIRSEQ_WINDOW = 5000  # its scripts read 100 s at a time, and many units depend on the window
_MARGIN = 48  # frames on each side of a window that are only context
_WIDTH_UNIT = 128

K = TypeVar("K")
Blocks = Iterable[Float[np.ndarray, "channels time"]]
AudioInput = PathLike | Sequence[PathLike] | ArrayLike


class Encoder:
    """A pretrained HuBERT or wav2vec 2.0 that turns audio into features and, with k-means centroids, into units.

    Audio is a file, a list of one file for each speaker, or samples [time] or [time, channel] at `rate`.
    """

    def __init__(self, name: str, layer: int | None, window: int, backend: Backend):
        shape, params = wav2vec.read_encoder(name, layer)
        self.shape, self.rate, self._mesh = shape, shape.sample_rate, device_mesh()
        self._window, self._margin = window, min(_MARGIN, window // 8)
        abstract_model = AbstractModel(lambda rngs: Wav2Vec(shape, backend, rngs))
        abstract_model.check(params, name)
        self._params = place(abstract_model.for_inference(params), self._mesh)
        last = f"layers.{shape.depth - 1}.feed_forward.contract"
        self.units = Units(
            encoder=Path(name).resolve().name if Path(name).expanduser().exists() else name,
            encoder_digest=unit_files.digest(*(params[f"{name}.weight"] for name in ("projection", last))),
            layer=shape.depth,
            window=window,
            frame_rate=self.rate / shape.hop,
        )
        self._centroids = None

        def encode(batch: tuple[Array, Array], params: Params, centroids: Array | None) -> Array:
            states = abstract_model.bind(params)(*batch)
            return states if centroids is None else nearest(states, centroids)

        self._function, self._encode = encode, AcrossRows(encode, self._mesh)
        # A backend that works in tiles gets one window a device: there, programs that run at once can deadlock in
        # the first norm's QR of several rows, which waits for the threads that they occupy.
        self._device_frames = 1 if backend.feature_tile_frames else backend.inference_pass_frames

    def __repr__(self) -> str:
        return f"Encoder({self.units.encoder!r}, layer={self.units.layer}, clusters={self.units.clusters})"

    @property
    def batch_frames(self) -> int:
        """How many frames of full windows a batch holds, over all of the encoder's devices."""
        return max(self._device_frames // self._window, 1) * self._window * self._mesh.size

    def keep_to_this_host(self) -> None:
        """Moves to this host's devices, so that each host can encode audio of its own."""
        if self._mesh.is_multi_process:
            self._mesh = local_mesh()
            self._params, self._centroids = place((self._params, self._centroids), self._mesh)
            self._encode = AcrossRows(self._function, self._mesh)

    def quantize_with(self, units: Units, origin: object) -> None:
        """Takes the centroids of `units`, if they fit this encoder. Errors name them as `origin`."""
        joined = self.units.joined(units, "the encoder", origin)
        if (centroids := joined.centroid_array()) is None:
            raise UserError(f"{origin} has no centroids. Name them with centroids: a .npy file, km.bin or a folder.")
        if centroids.shape[1] != self.shape.width:
            raise UserError(
                f"{origin} has centroids of width {centroids.shape[1]}, for features of {self.shape.width}."
            )
        self.units, self._centroids = joined, place(centroids, self._mesh)

    def features(self, audio: AudioInput, rate: int | None = None) -> Float[np.ndarray, "channels frames width"]:
        """The output of the chosen layer."""
        return self._whole(audio, rate, quantize=False)

    def encode(self, audio: AudioInput, rate: int | None = None, *, frames: int | None = None) -> Conversation:
        """A string of units for each channel (unitA, unitB and so on), perhaps of only the first `frames`."""
        rows = self._whole(audio, rate, quantize=True, frames=frames).tolist()
        strings = (" ".join(map(str, row)) for row in rows)
        return Conversation(zip(channel_names(len(rows)), strings, strict=True), self.units, heard=True)

    def pieces(
        self, streams: Iterable[tuple[K, Blocks]], *, quantize: bool, most: int | None = None
    ) -> Iterator[tuple[K, np.ndarray, np.ndarray]]:
        """Encodes streams of audio of any length, in batches of windows that may come from several of them.

        For each window in order, up to `most`, it yields the stream's key, the units or features, and their samples.
        """
        if quantize and self._centroids is None:
            raise UserError("This encoder has no centroids. Load it with some, or fit them with encode_corpus.")
        shape = self.shape
        every = (
            (key, samples, kept)
            for key, blocks in streams
            for samples, kept in overlapping(blocks, self._window, self._margin, shape.hop, shape.field)
        )
        for windows in groups_of_size(
            itertools.islice(every, most), lambda x: self._width(x[1]), 2 * self.batch_frames
        ):
            results = iter(self._rows([row for _, samples, _ in windows for row in samples], quantize))
            for key, samples, kept in windows:
                own = samples[:, kept.start * shape.hop : kept.stop * shape.hop]
                yield key, np.array([next(results)[kept] for _ in samples]), own

    def _width(self, samples: Float[np.ndarray, "... time"]) -> int:
        """The number of frames to which a window is padded."""
        frames = self.shape.frames(samples.shape[-1])
        return min(round_up(frames, _WIDTH_UNIT), self._window + -self._window % _WIDTH_UNIT)

    def _rows(self, rows: Sequence[np.ndarray], quantize: bool) -> list[np.ndarray]:
        def run(batch: Batch) -> np.ndarray:
            own = [rows[index] if index >= 0 else rows[0][:0] for index in filled(batch)]
            # What follows the last frame counts in the norms over time.
            samples = stack(own, self.shape.samples(batch.width + 1) - 1)
            centroids = self._centroids if quantize else None
            return self._encode((samples, np.array([*map(len, own)])), self._params, centroids)

        return runtime.by_row(run, full_batches([*map(self._width, rows)], self._device_frames, self._mesh.size))

    def _whole(self, audio: AudioInput, rate: int | None, *, quantize: bool, frames: int | None = None) -> np.ndarray:
        name, paths = "The audio", [audio] if isinstance(audio, str | os.PathLike) else audio
        if isinstance(paths, list | tuple) and paths and isinstance(paths[0], str | os.PathLike):
            if rate:
                raise UserError("rate is for arrays: a file states its own.")
            name, blocks = str(paths[0]), Recording("", tuple(Path(x).expanduser() for x in paths)).blocks(self.rate)
        else:
            samples = as_floats(cast(ArrayLike, audio))
            if not rate or samples.ndim not in (1, 2):
                raise UserError("Pass a file, or samples [time] or [time, channel] with their rate.")
            samples = samples[:, None] if samples.ndim == 1 else samples
            channel_names(samples.shape[1])
            blocks = iter([Audio(samples, rate).at(self.rate).T])
        needed = None if frames is None else frames // (self._window - 2 * self._margin) + 1
        if not (pieces := [piece for _, piece, _ in self.pieces([(name, blocks)], quantize=quantize, most=needed)]):
            raise Unreadable(f"{name} is shorter than one frame.")
        return np.concatenate(pieces, 1)[:, :frames]


def _is_joblib(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() != ".npy"


def read_units(path: Path) -> Units:
    """The centroids in a folder that `encode` wrote, a .npy file or a joblib file, with what is known of them."""
    if path.is_dir():
        return Units.in_folder(path)
    centroids = kmeans.read_centroids(path) if _is_joblib(path) else read_array(path, path)
    units, beside = Units.of_centroids(centroids, path), Units.in_folder(path.parent)
    about_these = beside.centroids_digest in (None, units.centroids_digest)
    return units.joined(beside, path, path.parent) if about_these else units


def load_encoder(
    name: PathLike,
    layer: int | None = None,
    centroids: PathLike | Units | None = None,
    *,
    window: int | None = None,
    precision: Precision = "auto",
    attention_kernel: Kernel = "auto",
) -> Encoder:
    """Loads HuBERT or wav2vec 2.0 from a Hugging Face name or folder, or from a fairseq .pt file.

    `centroids` is a .npy or km.bin file, a folder that `encode` wrote, or a model's `units`. `layer` counts
    from 1; by default it is that of the centroids or, without any, the middle one. `window` is how many
    frames it reads at once; by default as for the centroids (5,000 for fairseq's km.bin), or else 1,024.
    """
    runtime.use_compile_cache()
    origin = "the model" if isinstance(centroids, Units) else centroids
    units = read_units(Path(centroids).expanduser()) if isinstance(centroids, str | os.PathLike) else centroids
    if units and units.centroids and layer is None and (layer := units.layer) is None:
        raise UserError(f"{origin} does not say which layer it was fitted on. Give layer: 12 for dGSLM's Fisher units.")
    from_fairseq = isinstance(centroids, str | os.PathLike) and _is_joblib(Path(centroids).expanduser())
    window = Units(window=window).window or (units and units.window) or (_FAIRSEQ_WINDOW if from_fairseq else _WINDOW)
    encoder = Encoder(os.fspath(name), layer, window, runtime.choose_backend(precision, attention_kernel))
    runtime.release_free_memory()
    if units:
        encoder.quantize_with(units, origin)
    return encoder
