"""Mimi as an encoder and a decoder, and the voices that are trained for it."""

import json
import os
import shutil

import hypothesis
import numpy as np
import pytest
import soundfile
from hypothesis import strategies
from safetensors.numpy import load_file, save_file

import unitjax
from tests.commands import call
from tests.support import FIXTURES, VOCODER, read_jsonl
from tests.tones import HOP, MIMI, RATE, SMALL
from unitjax import UserError
from unitjax.audio.chunks import ChunkedNetwork
from unitjax.audio.codec import Codec
from unitjax.backend.runtime import choose_backend
from unitjax.data.voice import Alignment
from unitjax.models.layers.causal import History


@pytest.fixture(scope="module")
def reference():
    return dict(np.load(MIMI / "reference.npz"))


@pytest.fixture(scope="module")
def encoder():
    return unitjax.load_encoder(MIMI, precision="float32")


@pytest.fixture(scope="module")
def folder(tone_calls):
    return tone_calls


@pytest.fixture(scope="module")
def voice(folder):
    return unitjax.load_vocoder(folder / "voice")


def through(codec, samples):
    latents = np.concatenate([chunk for _, chunk in codec.latents([(0, [samples[None]])])], 1)
    decoder, params = codec.decoder()
    network = ChunkedNetwork(lambda params, x, state: decoder.bind(params)(x, state), params, (1, 8))
    chunks = np.split(latents, range(8, latents.shape[1], 8), 1)
    return latents[0], np.concatenate([sound for _, sound, _ in network.run([(0, chunks)])], 1).ravel()


def test_codes_latents_and_sound_are_those_of_transformers_far_past_the_window(encoder, reference):
    assert encoder.encode(reference["samples"], RATE)["unitA"].split() == list(map(str, reference["codes"]))
    latents, sound = through(Codec(str(MIMI), choose_backend("float32")), reference["samples"])
    np.testing.assert_allclose(latents, reference["latents"], atol=1e-4)
    np.testing.assert_allclose(sound, reference["sound"], atol=1e-4)


@pytest.mark.skipif(not os.environ.get("UNITJAX_TEST_HUB"), reason="UNITJAX_TEST_HUB allows fetching models")
def test_the_published_mimi_gives_what_it_does_in_transformers():
    expected, time = np.load(MIMI / "published.npz"), np.arange(140 * 1920) / 24_000
    samples = (0.3 * np.sin(2 * np.pi * (100 + 20 * time) * time) * np.sin(3 * time) ** 2).astype(np.float32)
    units = unitjax.load_encoder("kyutai/mimi", precision="float32").encode(samples, 24_000)["unitA"]
    assert (np.array(units.split(), int) == expected["codes"]).mean() > 0.98
    _, sound = through(Codec("kyutai/mimi", choose_backend("float32")), samples)
    assert np.median(np.abs(sound[::100] - expected["every_100th"])) < 1e-3


def test_live_audio_gets_the_units_of_the_whole_recording(encoder, reference):
    stream, cuts = encoder.stream(), np.sort(np.random.default_rng(0).integers(len(reference["samples"]), size=90))
    units = np.concatenate([stream.push(piece) for piece in np.split(reference["samples"], cuts)], 1)
    np.testing.assert_array_equal(units[0], reference["codes"])
    with pytest.raises(UserError, match="with 1 channel"):
        stream.push(np.zeros((5, 2)))


def differences(params, x, state):
    history = History(state)
    extended = history.extend(x, 1)
    return extended[:, :, 1:] - extended[:, :, :-1], history.after(x)


DIFFERENCES = ChunkedNetwork(differences, (), (3, 4))


@hypothesis.given(strategies.lists(strategies.integers(0, 19), max_size=9))
def test_sequences_that_share_rows_come_back_in_order_and_each_starts_anew(lengths):
    sequences = [np.random.default_rng(n).random((2, n, 1), np.float32) for n in lengths]
    chunks = [(key, [x[:, at : at + 4] for at in range(0, x.shape[1], 4)]) for key, x in enumerate(sequences)]
    results = list(DIFFERENCES.run(chunks))
    assert [key for key, _, _ in results] == [key for key, own in chunks for _ in own]
    for key, x in enumerate(sequences):
        found = np.concatenate([x[:, :0], *(output for own, output, _ in results if own == key)], 1)
        np.testing.assert_allclose(found, np.diff(x, axis=1, prepend=0), atol=1e-6)


@pytest.mark.parametrize(
    ("rate", "places"), [(12.5, [[2], [3]]), (50, [[8, 9, 10, 11], [12, 13, 14, 15]]), (20, [[3, 4], [5, 6]])]
)
def test_units_of_any_rate_lie_over_the_frames_of_their_time(rate, places):
    assert Alignment(rate, 12.5).places(2, 4).tolist() == places


def test_a_codec_has_its_own_units_and_no_options_for_them(folder):
    about = json.loads((folder / "units/units.json").read_text())
    assert (about["frame_rate"], about["clusters"], about["encoder"]) == (25, 16, "mimi") and about["silent_units"]
    with pytest.raises(UserError, match="no layer to choose"):
        unitjax.load_encoder(MIMI, 2)
    with pytest.raises(UserError, match="clusters is for fitting"):
        unitjax.encode_corpus(unitjax.load_encoder(MIMI), folder / "calls", folder / "other", clusters=5)


def test_a_voice_explains_most_of_the_latent(folder):
    assert unitjax.load(folder / "voice").evaluate()["latent_mse"] < 0.7


def test_a_folder_is_spoken_in_stereo_on_the_clock_of_its_recordings(folder):
    call("vocode", "--input=units", "--vocoder=voice", "--output=spoken", cwd=folder)
    (line,) = read_jsonl(folder / "spoken/units.jsonl")
    samples, rate = soundfile.read(folder / "spoken" / line["wav"])
    assert (samples.shape, rate) == ((6 * RATE, 2), RATE)


def test_live_units_get_the_sound_of_the_whole_record_two_frames_late(voice):
    units, stream = np.random.default_rng(0).integers(16, size=(2, 40)), voice.stream(2)
    live = np.concatenate([stream.push(piece) for piece in np.split(units, [1, 1, 4, 21], 1)])
    np.testing.assert_allclose(live, voice.vocode(list(units))[: -2 * HOP], atol=0.03)
    with pytest.raises(UserError, match="units from 0 to 15"):
        stream.push([[16], [0]])


def test_speakers_are_numbered_or_heard(folder):
    units = [[1, 2, 3, 4, 5]] * 2
    usual, swapped = (unitjax.load_vocoder(folder / "voice", speakers=x).vocode(units) for x in ([0, 5], [5, 0]))
    assert not np.allclose(usual[:, 0], usual[:, 1], atol=1e-4)
    np.testing.assert_allclose(swapped, usual[:, ::-1], atol=1e-5)
    heard = unitjax.load_vocoder(folder / "voice", speaker_audio=folder / "calls/1.wav")
    assert heard.vocode(units).shape == usual.shape
    soundfile.write(folder / "quiet.wav", np.zeros(RATE), RATE)
    with pytest.raises(UserError, match="too little speech in channel 1"):
        unitjax.load_vocoder(folder / "voice", speaker_audio=folder / "quiet.wav")


def test_units_without_repeats_get_durations(folder):
    silent = json.loads((folder / "units/units.json").read_text())["silent_units"]
    samples = unitjax.load_vocoder(folder / "voice", dur_prediction=True).vocode([list(range(16)), silent[:1]])
    assert len(samples) > 16 * HOP and not samples[-HOP:, 1].any()


def test_recordings_are_continued_as_audio(folder):
    flags = "--checkpoint=dialogue --input=calls/0.wav --prompt-frames=20 --frames=5 --vocoder=voice --output=0.wav"
    call("generate", *flags.split(), f"--encoder={MIMI}", cwd=folder)
    assert soundfile.read(folder / "0.wav")[0].shape == (25 * HOP, 2)
    with pytest.raises(UserError, match="is a dialogue model"):
        unitjax.load_vocoder(folder / "dialogue")


def test_a_shared_voice_has_no_path_and_takes_only_its_own_codec(folder, voice, tmp_path):
    call("convert", f"--checkpoint={folder / 'voice'}", "--output=shared", cwd=tmp_path)
    assert unitjax.load(tmp_path / "shared").config.model.codec == "mimi"
    np.testing.assert_array_equal(unitjax.load_vocoder(tmp_path / "shared", MIMI).vocode("1 2"), voice.vocode("1 2"))
    weights = load_file(shutil.copytree(MIMI, tmp_path / "other") / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, tmp_path / "other/model.safetensors")
    with pytest.raises(UserError, match="another codec"):
        unitjax.load_vocoder(tmp_path / "shared", tmp_path / "other")


def test_other_units_are_refused(voice):
    with pytest.raises(UserError, match="differ in frame rate"):
        voice.vocode({"unitA": "1 2", "about_units": {"frame_rate": 50}})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda units: (units / ".encoded/recordings.json").unlink(), "Run its encode command again"),
        (lambda units: (units / "train.unitA").write_text("1 x\n"), "line 1: these are not the units"),
        (lambda units: (units / "train.ids").unlink(), "a folder that encode wrote"),
        (lambda units: [path.write_text("1 2 3\n" * 3) for path in units.glob("train.unit?")], "has changed since"),
    ],
)
def test_a_folder_that_does_not_match_its_recordings_is_refused(folder, tmp_path, damage, message):
    damage(units := shutil.copytree(folder / "units", tmp_path / "units"))
    with pytest.raises(UserError, match=message):
        unitjax.fit(unitjax.load_config("voice", SMALL | {"data.path": units}), tmp_path / "run")


def test_the_yaml_file_names_the_vocoder_and_the_rate_of_its_files(folder, tmp_path):
    data = shutil.copytree(FIXTURES / "speech2unit", tmp_path / "data")
    flags = ["--checkpoint=s2ut_transformer.pt", "--input=test.tsv", "--beam=1", "--max-len-a=0", "--max-len-b=4"]
    (output := tmp_path / "spoken").mkdir()
    with pytest.raises(UserError, match="--vocoder for audio"):
        call("generate", *flags, f"--output={output}", cwd=data)
    with (data / "config.yaml").open("a") as settings:
        settings.write(f"\nvocoder:\n  type: code_hifigan\n  checkpoint: {VOCODER}\noutput_sample_rate: 8000\n")
    call("generate", *flags, f"--output={output}", cwd=data)
    line = read_jsonl(output / "units.jsonl")[0]
    written, own = soundfile.info(output / line["wav"]), unitjax.load_vocoder(VOCODER)
    assert written.samplerate == 8000 != own.rate
    assert written.duration == pytest.approx(len(own.vocode(line["unit"])) / own.rate, abs=1e-3)


def test_turns_counts_its_default_lengths_in_seconds(folder):
    with pytest.raises(UserError, match=r"together \(16 \+ 500\)"):  # half the context, and 20 s at 25 Hz
        unitjax.compare_turns(unitjax.load(folder / "dialogue"))
