"""HuBERT and wav2vec 2.0 as encoders. They read overlapping windows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jax import Array
from jaxtyping import Float

from unitjax.audio.batches import full_batches, groups_of_size
from unitjax.audio.codec import Blocks
from unitjax.audio.encoder import Encoder, short_name
from unitjax.backend import runtime
from unitjax.backend.plain import Backend
from unitjax.backend.sharding import AcrossRows, device_mesh, local_mesh, place
from unitjax.core.errors import UserError
from unitjax.data.activity import levels
from unitjax.data.batching.collate import filled, overlapping, stack
from unitjax.data.batching.plan import Batch, round_up
from unitjax.data.formats import units as unit_files
from unitjax.data.formats.units import Units
from unitjax.interop import wav2vec
from unitjax.models.parameters import AbstractModel, Params
from unitjax.models.wav2vec import Wav2Vec, nearest

_MARGIN = 48  # frames on each side of a window that are only context
_WIDTH_UNIT = 128


class WindowedEncoder(Encoder):
    """A pretrained HuBERT or wav2vec 2.0, whose units are the nearest of some k-means centroids."""

    def __init__(self, name: str, layer: int | None, window: int, backend: Backend):
        shape, params = wav2vec.read_encoder(name, layer)
        self.shape, self._mesh = shape, device_mesh()
        self.rate, self.hop, self.width = shape.sample_rate, shape.hop, shape.width
        self._window, self._margin = window, min(_MARGIN, window // 8)
        abstract_model = AbstractModel(lambda rngs: Wav2Vec(shape, backend, rngs))
        abstract_model.check(params, name)
        self._params = place(abstract_model.for_inference(params), self._mesh)
        last = f"layers.{shape.depth - 1}.feed_forward.contract"
        self.units = Units(
            encoder=short_name(name),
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

    @property
    def batch_frames(self) -> int:
        return max(self._device_frames // self._window, 1) * self._window * self._mesh.size

    def keep_to_this_host(self) -> None:
        if self._mesh.is_multi_process:
            self._mesh = local_mesh()
            self._params, self._centroids = place((self._params, self._centroids), self._mesh)
            self._encode = AcrossRows(self._function, self._mesh)

    def quantize_with(self, units: Units, origin: object) -> None:
        super().quantize_with(units, origin)
        self._centroids = place(self.units.centroid_array(), self._mesh)

    def pieces[K](
        self, streams: Iterable[tuple[K, Blocks]], *, quantize: bool, frames: int | None = None
    ) -> Iterator[tuple[K, np.ndarray, np.ndarray]]:
        if quantize and self._centroids is None:
            raise UserError("This encoder has no centroids. Load it with some, or fit them with encode_corpus.")
        shape, most = self.shape, None if frames is None else frames // (self._window - 2 * self._margin) + 1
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
                yield key, np.array([next(results)[kept] for _ in samples]), levels(own, shape.hop)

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
