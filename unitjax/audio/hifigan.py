"""fairseq's unit HiFi-GAN as a vocoder. It reads overlapping windows."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from unitjax.audio.batches import full_batches, groups_of_size
from unitjax.audio.vocoder import Channels, Utterance, Vocoder, side_by_side
from unitjax.backend import runtime
from unitjax.backend.plain import Backend
from unitjax.backend.sharding import AcrossRows, device_mesh, place
from unitjax.core.errors import UserError
from unitjax.data.batching.collate import filled, overlapping, stack
from unitjax.data.batching.plan import Batch, round_up
from unitjax.data.formats.units import Units
from unitjax.interop.hifigan import read_vocoder
from unitjax.models.hifigan import UnitHifiGan
from unitjax.models.parameters import AbstractModel

_WINDOW, _WIDTH_UNIT = 384, 64  # frames
_FRAME_COST = 8  # a batch holds this many times fewer frames than a transformer's, as each is hundreds of samples
_DGSLM_SPEAKERS = (0, 4)  # those of fairseq's script, for the released vocoder


class _Window(NamedTuple):
    units: Int[np.ndarray, " frames"]
    kept: slice  # the other frames are only context
    speaker: int

    @property
    def width(self) -> int:
        """The number of frames to which it is padded."""
        return round_up(len(self.units), _WIDTH_UNIT)


class HifiGan(Vocoder):
    """A unit HiFi-GAN. It always computes in float32, since bfloat16's rounding would be heard as noise."""

    def __init__(self, path: Path, config: Path, speakers: Sequence[int] | None, predict_durations: bool):
        shape, params = read_vocoder(path, config)
        if predict_durations and not shape.duration_predictor:
            raise UserError(f"{path} has no duration predictor.")
        super().__init__(path, shape.units, shape.speakers, speakers, predict_durations)
        self.shape, self.rate, self._mesh = shape, shape.sample_rate, device_mesh()
        self.units = dataclasses.replace(Units.in_folder(path.parent), frame_rate=self.rate / shape.hop)
        # Its convolutions are narrow and in no loop, so the plain form is the fastest on a CPU too.
        backend = Backend(runtime.choose_backend("float32").dtype)  # choosing also reports an unused accelerator
        abstract_model = AbstractModel(lambda rngs: UnitHifiGan(shape, backend, rngs))
        abstract_model.check(params, f"{path}, with {config},")
        self._params = place(params, self._mesh)
        self._synthesize = AcrossRows(
            lambda x, p: abstract_model.bind(p)(x["units"], x["speaker"], x["length"]), self._mesh
        )
        self._predictor = AcrossRows(lambda x, p: abstract_model.bind(p).durations(x["units"], x["length"]), self._mesh)

    def _durations(self, rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        durations = self._in_batches(self._predictor, (x for row in rows for x in self._windows(row)), 1)
        return (np.concatenate([row[:0], *(next(durations) for _ in self._windows(row))]) for row in rows)

    def _waveforms(self, utterances: Sequence[Utterance]) -> Iterator[Iterator[np.ndarray]]:
        every = (window for rows, _ in utterances for step in self._steps(rows) for window in step if window)
        samples = self._in_batches(self._synthesize, every, self.shape.hop)
        return (self._blocks(rows, samples) for rows, _ in utterances)

    def _windows(self, units: Int[np.ndarray, " frames"], speaker: int = 0) -> Iterator[_Window]:
        """Cuts one channel into windows. Margins as wide as the receptive field give the result of one pass."""
        reach = self.shape.reach + (self.shape.duration_predictor or (0, 0))[1]
        return (_Window(*window, speaker) for window in overlapping([units], max(_WINDOW, 4 * reach), reach))

    def _steps(self, rows: Channels) -> Iterator[tuple[_Window | None, ...]]:
        """The windows of all channels, side by side. A channel that has ended has None."""
        count = self.shape.speakers
        usual = _DGSLM_SPEAKERS if count > max(_DGSLM_SPEAKERS) else ()
        speakers = self._speakers or [*usual, *(x for x in range(count) if x not in usual)] or [0]
        return itertools.zip_longest(*map(self._windows, rows, itertools.cycle(speakers)))

    def _blocks(self, rows: Channels, samples: Iterator[np.ndarray]) -> Iterator[Float[np.ndarray, "time channels"]]:
        """Yields the waveform in blocks. With predicted durations, a channel that ends early goes on as silence."""
        held = [np.zeros(0, np.float32)] * len(rows)
        for step in self._steps(rows):
            held = [np.concatenate([old, next(samples)]) if new else old for old, new in zip(held, step, strict=True)]
            ready = min(len(old) for old, new in zip(held, step, strict=True) if new)
            yield side_by_side(held, ready)
            held = [old[ready:] for old in held]
        yield side_by_side(held, max(map(len, held)))

    def _in_batches(self, compute: AcrossRows, windows: Iterable[_Window], per_frame: int) -> Iterator[np.ndarray]:
        """What `compute` gives for the kept frames of each window. It runs only a few batches ahead."""
        frames, devices = runtime.backend_type().inference_pass_frames // _FRAME_COST, self._mesh.size

        def run(group: list[_Window], batch: Batch) -> np.ndarray:
            own = [
                group[index] if index >= 0 else group[0]._replace(units=group[0].units[:0]) for index in filled(batch)
            ]
            arrays = {
                "units": stack([window.units for window in own], batch.width),
                "speaker": np.array([window.speaker for window in own], np.int32),
                "length": np.array([len(window.units) for window in own], np.int32),
            }
            return compute(arrays, self._params)

        for group in groups_of_size(windows, lambda x: x.width, 8 * max(frames // _WINDOW, 1) * _WINDOW * devices):
            batches = full_batches([window.width for window in group], frames, devices)
            for (_, kept, _), result in zip(group, runtime.by_row(functools.partial(run, group), batches), strict=True):
                yield result[kept.start * per_frame : kept.stop * per_frame]
