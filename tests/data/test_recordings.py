import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from unitjax import UserError
from unitjax.data.batching.collate import overlapping
from unitjax.data.recordings import Recording, find_recordings


@given(
    st.lists(st.integers(0, 90), max_size=6), st.integers(0, 3), st.integers(1, 9), st.integers(1, 4), st.integers(0, 3)
)
def test_windows_keep_every_frame_once_with_its_margins(blocks, margin, middle, hop, extra):
    stream, field, kept = np.arange(sum(blocks)), hop + extra, []
    frames = max((len(stream) - field) // hop + 1, 0)
    for piece, part in overlapping(np.split(stream, np.cumsum(blocks)), middle + 2 * margin, margin, hop, field):
        own = piece[: len(piece) - field + 1 : hop] // hop
        assert len(own) <= middle + 2 * margin
        assert own[0] <= max(own[part][0] - margin, 0) and own[-1] >= min(own[part][-1] + margin, frames - 1)
        kept += own[part].tolist()
    assert kept == list(range(frames))


def test_files_of_other_rates_and_lengths_stay_aligned(tmp_path):
    signals = {rate: np.random.default_rng(0).uniform(-0.5, 0.5, n * rate) for rate, n in ((44100, 12), (8000, 7))}
    for rate, signal in signals.items():
        soundfile.write(tmp_path / f"{rate}.wav", signal, rate, "FLOAT")
    samples = np.concatenate(list(Recording("", (tmp_path / "44100.wav", tmp_path / "8000.wav")).blocks(16000)), 1)
    for row, (rate, signal) in zip(samples, signals.items(), strict=True):
        whole = soxr.resample(signal, rate, 16000)
        np.testing.assert_allclose(row, np.pad(whole, (0, 12 * 16000 - len(whole))), atol=1e-4)


def test_speakers_are_paired_by_name_or_by_folder(tmp_path):
    for name in ("agent/a/1.wav", "Caller/a/1.FLAC", "agent/._1.wav", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_recordings(tmp_path, ["caller/", "agent/"]) == [
        Recording("a/1", (tmp_path / "Caller/a/1.FLAC", tmp_path / "agent/a/1.wav"))
    ]
    (tmp_path / "agent/2.wav").touch()
    with pytest.raises(UserError, match=r"2\.wav has no partner with caller/"):
        find_recordings(tmp_path, ["caller/", "agent/"])
