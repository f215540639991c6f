"""The speech front end: from a recording or stored features to a model's input, as config.yaml describes it."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from unitjax.core.errors import UserError
from unitjax.data.formats.audio import Audio, filterbank
from unitjax.data.formats.speech_config import SpecAugment, SpeechConfig, Transform
from unitjax.data.formats.yaml_file import needed
from unitjax.data.shapes import Features

_LOWEST_RATE = 1000

OWN_RATE = "own_rate"  # the asset of a fairseq model whose rate nothing states, and of those fine-tuned from it


def read_statistics(config: SpeechConfig, folder: Path) -> dict[str, list[float]] | None:
    """The mean and standard deviation for global CMVN, or None if no split uses it."""
    if config.use_audio_input or not any("global_cmvn" in (names or ()) for names in config.transforms.values()):
        return None
    if not config.global_cmvn.stats_npz_path:
        raise UserError(f"The global_cmvn transform in {folder} needs global_cmvn.stats_npz_path.")
    path = needed(folder, config.global_cmvn.stats_npz_path, "the statistics for global_cmvn")
    try:
        with np.load(path) as file:
            statistics = {name: file[name].astype(float).ravel() for name in ("mean", "std")}
    except (ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile):
        raise UserError(f"{path} is not a .npz file with the arrays mean and std.") from None
    if not (statistics["std"] > 0).all() or len(statistics["std"]) != len(statistics["mean"]):
        raise UserError(f"{path}: std must be positive, and as long as mean.")
    return {name: values.tolist() for name, values in statistics.items()}


class Frontend:
    """Computes a model's input from one recording or array."""

    def __init__(self, config: SpeechConfig, statistics: dict[str, list[float]] | None, *, own_rate: bool = False):
        """With `own_rate`, the filterbanks of a recording are computed at its own rate, as in fairseq."""
        self._own_rate = own_rate and not config.use_audio_input
        self.config = config
        self._statistics = {name: np.array(x, np.float32) for name, x in (statistics or {}).items()}
        self.rate = config.use_sample_rate if config.use_audio_input else config.sample_rate
        self._per_channel = 1 if config.use_audio_input else config.input_feat_per_channel
        channels = config.input_channels if config.use_audio_input else config.input_transformed_channels
        self.width = self._per_channel * channels

    def features(self, source: Float[np.ndarray, "T ..."] | Audio) -> Features:
        """The filterbanks or samples, before any transform. A 1-D array is a waveform at the configured rate."""
        config = self.config
        if isinstance(source, np.ndarray) and source.ndim == 1:
            source = Audio(source[:, None], self.rate)
        if isinstance(source, Audio):
            rate = source.rate if self._own_rate else self.rate
            if rate < _LOWEST_RATE:
                raise UserError(f"its rate is {rate} Hz, too low for filterbanks.")
            samples = source.at(rate)
            samples = samples.mean(1, keepdims=True) if config.input_channels == 1 else samples
            if not config.use_audio_input:
                samples = np.hstack([filterbank(channel, rate, self._per_channel) for channel in samples.T])
            source = samples
        if source.shape[1:] != (expected := self._per_channel * config.input_channels,):
            raise UserError(
                f"it gives features of shape {source.shape}, but input_feat_per_channel x input_channels is {expected}."
            )
        if config.standardizes and len(source):
            return (source - source.mean()) / np.sqrt(source.var() + 1e-5)
        return source

    def transformed(self, x: Features, names: Sequence[Transform], seed: int | Sequence[int]) -> Features:
        """Applies the named feature transforms in order. `seed` is for SpecAugment."""
        config = self.config
        for name in names:
            if name == "utterance_cmvn":
                deviation = np.sqrt(x.var(0).clip(1e-10)) if config.utterance_cmvn.norm_vars else 1
                x = (x - x.mean(0) * config.utterance_cmvn.norm_means) / deviation
            elif name == "global_cmvn":
                if len(self._statistics["mean"]) != x.shape[1]:
                    raise UserError(f"it has {x.shape[1]} features, and global_cmvn {len(self._statistics['mean'])}.")
                x = (x - self._statistics["mean"]) / self._statistics["std"]
            elif name == "delta_deltas":
                first = deltas(x, config.delta_deltas.win_length)
                x = np.hstack([x, first, deltas(first, config.delta_deltas.win_length)])
            else:
                x = spec_augment(x, config.specaugment, np.random.default_rng(seed))
        if x.shape[1] != self.width:
            raise UserError("delta_deltas must be among the transforms of every split, or of none.")
        if not np.isfinite(x).all():
            raise UserError("its features are not finite.")
        return x.astype(np.float32)


def deltas(x: Features, window: int) -> Features:
    """Delta features: the slope of a line through each window of frames, with the end frames repeated."""
    offsets = np.arange(-((window - 1) // 2), (window - 1) // 2 + 1)
    neighbours = x[(np.arange(len(x))[:, None] + offsets).clip(0, len(x) - 1)]
    return np.einsum("twf,w->tf", neighbours, np.float32(offsets / (offsets**2).sum()))


def spec_augment(x: Features, policy: SpecAugment, random: np.random.Generator) -> Features:
    """SpecAugment (arXiv 1904.08779): a warp in time, then masks over bands of features and of frames."""
    frames, max_warp = len(x), policy.time_warp_W
    if 0 < 2 * max_warp < frames - 1:
        anchor = int(random.integers(max_warp, frames - max_warp))
        moved = anchor + int(random.integers(1 - max_warp, max_warp))
        times = np.interp(np.arange(frames), [0, moved, frames - 1], [0, anchor, frames - 1])
        before = times.astype(int).clip(max=frames - 2)
        x = x[before] + (x[before + 1] - x[before]) * (times - before)[:, None]
    fill, x = x.mean() if policy.mask_value is None else policy.mask_value, x.copy()
    longest = min(policy.time_mask_T, int(frames * policy.time_mask_p))
    for view, count, widest in ((x.T, policy.freq_mask_N, policy.freq_mask_F), (x, policy.time_mask_N, longest)):
        for size in random.integers(max(min(widest, len(view)), 1), size=count):
            start = random.integers(len(view) - size)
            view[start : start + size] = fill
    return x
