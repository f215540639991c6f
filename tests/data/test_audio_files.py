"""Audio files as people have them. The expected samples are those written, or what libsndfile reads."""

import contextlib
import io
import wave

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from unitjax import UserError
from unitjax.data.activity import speaking_in
from unitjax.data.formats import audio
from unitjax.data.recordings import Recording, find_recordings, read_each, survey

RATE = 16_000
TIME = np.arange(5 * RATE)[:, None] / RATE
SWEEP = 0.4 * np.sin(2 * np.pi * np.array([200, 300]) * TIME * (1 + TIME / 4))  # no stretch is like another
FORMATS = {
    "16.wav": "PCM_16",
    "24.wav": "PCM_24",
    "8.wav": "PCM_U8",
    "float.wav": "DOUBLE",
    "ulaw.wav": "ULAW",
    "adpcm.wav": "IMA_ADPCM",
    "a.flac": None,
    "a.aiff": None,
    "a.nist": "ULAW",
    "a.ogg": None,
    "a.mp3": None,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for name, subtype in FORMATS.items():
        soundfile.write(folder / name, SWEEP, RATE, subtype)
    return folder


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(container, codec, file=None):
    file = file or io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate=RATE)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(SWEEP.T, np.float32), "fltp", "stereo")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def in_blocks(path, rate=RATE):
    return np.concatenate(list(Recording("", (path,)).blocks(rate)), 1).T


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_has_libsndfiles_samples_whole_and_in_blocks(files, name):
    whole = audio.read(name, files)
    assert whole.rate == RATE and whole.samples.dtype == np.float32
    np.testing.assert_allclose(whole.samples, soundfile.read(files / name)[0], atol=1e-5)
    np.testing.assert_array_equal(in_blocks(files / name), whole.samples)


@given(st.sampled_from(list(FORMATS)), st.integers(1, len(SWEEP)), st.integers(0, 9000))
def test_a_segment_is_that_part_of_the_whole(files, name, from_end, length):
    start, length = len(SWEEP) - from_end, min(length, from_end)
    expected = soundfile.read(files / name)[0][start : start + length]
    np.testing.assert_allclose(audio.read(f"{name}:{start}:{length}", files).samples, expected, atol=1e-5)


def test_segments_near_the_end_of_a_flac_file_are_found(tmp_path):
    samples = np.pad(SWEEP[:100], ((200_000, 0), (0, 0)))
    for size in (len(samples), 3000):
        soundfile.write(tmp_path / "a.flac", samples[-size:], RATE)
        for start in range(size - 1, max(size - 16_000, 0), -2000):
            found = audio.read(f"a.flac:{start}:{size - start}", tmp_path).samples
            np.testing.assert_allclose(found, samples[start - size :], atol=1e-4)


def test_segments_of_opus_count_samples_at_the_recorded_rate(tmp_path):
    soundfile.write(tmp_path / "a.opus", SWEEP, RATE, "OPUS", format="OGG")
    segment = audio.read("a.opus:50000:8000", tmp_path)
    assert segment.rate == RATE and np.abs(segment.samples - SWEEP[50_000:58_000]).mean() < 0.03


@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("wav", "pcm_s16le"), ("mp4", "aac")])
def test_files_from_a_pipe_and_m4a_have_their_length(tmp_path, container, codec):
    (tmp_path / "a").write_bytes(encoded(container, codec, None if codec == "aac" else Pipe()))
    assert Recording("", (tmp_path / "a",)).measure() == (2, pytest.approx(5, abs=0.1))
    assert np.abs(audio.read("a", tmp_path).samples[: len(SWEEP)] - SWEEP).mean() < 0.01


def test_joined_mp3s_have_both_parts_and_keep_their_time(tmp_path):
    (tmp_path / "a.mp3").write_bytes(encoded("mp3", "libmp3lame") * 2)
    whole = in_blocks(tmp_path / "a.mp3")
    assert [len(whole) / RATE, Recording("", (tmp_path / "a.mp3",)).measure()[1]] == pytest.approx([10, 10], abs=0.3)
    np.testing.assert_allclose(audio.read("a.mp3:140000:900", tmp_path).samples, whole[140_000:140_900], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("piped_vbr.mp3", 11.96),
        ("joined.mp3", 12.07),
        ("vbr.mp3", 51.11),
        ("piped.flac", 51.11),
        ("123_2pcle_shn.sph", 1.86),
    ],
)
def test_real_files_with_misleading_headers_are_read_to_their_end(real_data, name, seconds):
    path = real_data.parent / "cases/audio" / name
    whole = audio.read(name, path.parent)
    assert len(whole.samples) / whole.rate == pytest.approx(seconds, abs=0.005)
    assert Recording("", (path,)).measure() == (2, pytest.approx(seconds, abs=0.1))
    np.testing.assert_array_equal(in_blocks(path, whole.rate), whole.samples)


def test_fishers_format_is_answered_with_the_command_that_converts_it(tmp_path):
    fields = "channel_count -i 2\nsample_rate -i 8000\nsample_n_bytes -i 1\nsample_count -i 8000\n"
    header = f"NIST_1A\n   1024\n{fields}sample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    (tmp_path / "fe.sph").write_bytes(header.ljust(1024).encode() + b"ajkg\2" + bytes(999))
    for read in (lambda: survey(find_recordings(tmp_path)), lambda: audio.read("fe.sph", tmp_path)):
        with pytest.raises(UserError, match=r"sph2pipe -f wav -p \S+fe\.sph'? \S+fe\.wav"):
            read()
    (tmp_path / "fe.wav").touch()
    assert find_recordings(tmp_path) == [Recording("fe", (tmp_path / "fe.wav",))]


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_samples_that_are_no_sound_are_refused(tmp_path, value):
    soundfile.write(tmp_path / "a.wav", np.append(np.zeros(999), value), RATE, "FLOAT")
    for read in (lambda: in_blocks(tmp_path / "a.wav"), lambda: audio.read("a.wav", tmp_path)):
        with pytest.raises(UserError, match=r"a\.wav holds samples that are not finite"):
            read()


def test_a_big_endian_wav_is_not_read_as_noise(tmp_path):
    soundfile.write(tmp_path / "a.wav", SWEEP, RATE, endian="BIG")
    with pytest.raises(UserError, match="big-endian"):
        audio.read("a.wav", tmp_path)


def test_a_cut_wav_gives_the_samples_that_it_has(files, tmp_path):
    content = (files / "16.wav").read_bytes()
    with wave.open(io.BytesIO(content)) as wav:
        header = len(content) - 4 * wav.getnframes()
    for size in (8192, len(SWEEP) - 2):
        (tmp_path / "a.wav").write_bytes(content[: header + 4 * size + 1])
        np.testing.assert_allclose(audio.read("a.wav", tmp_path).samples, SWEEP[:size], atol=1e-4)


@given(st.sampled_from(list(FORMATS)), st.integers(0, 9000), st.integers(0, 60), st.binary(max_size=4))
def test_a_damaged_file_gives_samples_or_a_message(files, name, size, place, noise):
    content, path = bytearray((files / name).read_bytes()[:size]), files / f"damaged-{name}"
    content[place : place + len(noise)] = noise
    path.write_bytes(content)
    with contextlib.suppress(UserError):
        assert np.isfinite(audio.read(path.name, files).samples).all()
    with contextlib.suppress(UserError):
        Recording("", (path,)).measure()


def test_unreadable_recordings_are_named_and_left_out_unless_none_is_left(files, tmp_path):
    for name, samples in {"good": SWEEP, "mono": SWEEP[:, 0], "short": SWEEP[:9]}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    (tmp_path / "cut.flac").write_bytes((files / "a.flac").read_bytes()[:9000])
    (tmp_path / "empty.m4a").touch()
    (tmp_path / "pointer.mp3").write_text("version https://git-lfs.github.com/spec/v1\n")
    skipped = []
    channels, usable = survey(find_recordings(tmp_path), skipped=skipped)
    assert channels == 2 and [x.name for x, _ in read_each(usable, speaking_in, skipped)] == ["good"]
    causes = ["empty.m4a is empty", "mp3 is a Git LFS", "mono.wav has 1", "cut.flac is damaged", "short.wav is shorter"]
    assert all(cause in reason for cause, reason in zip(causes, skipped, strict=True))
    with pytest.raises(UserError, match=r"No recording can be used.* 3 are needed"):
        survey(find_recordings(tmp_path), channels=3)
