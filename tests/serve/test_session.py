"""A session in Python, and over recordings."""

import gc
import json
import shutil

import jax
import numpy as np
import pytest
import soundfile

import unitjax
from tests.commands import call, snapshot
from tests.support import reference_model
from tests.tones import HOP, MIMI, RATE
from unitjax import UserError
from unitjax.serve.offline import responsiveness

TONE = (0.5 * np.sin(2 * np.pi * 50 * np.arange(2 * RATE + 17) / RATE)).astype(np.float32)


def converse(session, pieces):
    replies = [*map(session.push, pieces), session.finish()]
    units = {name: " ".join(reply.units[name] for reply in replies).split() for name in ("unitA", "unitB")}
    return np.concatenate([x.heard for x in replies]), np.concatenate([x.samples for x in replies]), units


@pytest.mark.parametrize("seed", range(3))
def test_the_answer_is_on_the_clock_of_the_input_however_that_is_cut(talker, seed):
    cuts = np.sort(np.random.default_rng(seed).integers(len(TONE), size=60))
    heard, sound, units = converse(talker.session(), np.split(TONE, cuts))
    np.testing.assert_array_equal(heard, TONE)
    _, whole_sound, whole_units = converse(talker.session(), [TONE])
    assert units == whole_units
    np.testing.assert_array_equal(sound, whole_sound)


def test_a_session_is_the_encoder_the_model_and_the_voice_in_turn(talker, tone_calls):
    _, sound, units = converse(talker.session(), [TONE])
    encoded = talker.encoder.encode(TONE, RATE)["unitA"].split()
    assert units["unitA"][: len(encoded)] == encoded
    spoken = unitjax.load_vocoder(tone_calls / "voice", speakers=[1]).vocode(" ".join(units["unitB"]))
    np.testing.assert_allclose(sound, spoken[: len(sound), 0], atol=0.03)


def test_input_at_another_rate_is_resampled(talker):
    heard, sound, _ = converse(
        talker.session(48_000), np.split(np.sin(2 * np.pi * 50 * np.arange(48_000) / 48_000), 50)
    )
    assert len(sound) == RATE
    np.testing.assert_allclose(heard[100:-100], np.sin(2 * np.pi * 50 * np.arange(RATE) / RATE)[100:-100], atol=0.01)


def test_a_new_session_or_temperature_compiles_nothing_and_collects_no_garbage(talker, monkeypatch):
    events = []
    monkeypatch.setattr(gc, "collect", lambda: events.append("collect"))
    jax.monitoring.register_event_duration_secs_listener(listener := lambda name, _, **__: events.append(name))
    try:
        session = talker.session(temperature=0.5, seed=7)
        session.push(TONE)
        session.set_temperature(2)
        session.push(TONE)
        assert not events
        jax.jit(lambda x: x + 1)(1)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_a_changed_temperature_is_that_of_a_session_that_started_with_it(talker):
    changed = talker.session()
    changed.set_temperature(0.1)
    cold, usual = (converse(talker.session(temperature=x), [TONE])[2] for x in (0.1, 1))
    assert converse(changed, [TONE])[2] == cold != usual


def test_without_a_voice_the_model_stays_silent_and_predicts_turns(talker):
    reply = unitjax.Talker(talker.model, encoder=MIMI).session().push(np.concatenate([TONE, 0 * TONE]))
    assert not reply.samples.any() and not reply.speaking[1].any() and not reply.speaking[0, -40:].any()
    assert reply.turns["unitB"]["now"].shape == (2 * len(TONE) // HOP,)


def test_mistakes_say_what_to_do(talker):
    with pytest.raises(UserError, match=r"needs a causal encoder\. Run encode with --encoder=kyutai/mimi"):
        unitjax.Talker(reference_model("dlm5"))
    with pytest.raises(UserError, match="one channel"):
        talker.session().push(np.zeros((9, 2)))
    with pytest.raises(UserError, match="sample rate"):
        talker.session(0)
    (session := talker.session()).finish()
    with pytest.raises(UserError, match="has finished"):
        session.push(TONE)


def test_latency_counts_only_the_models_answers():
    rows = ["####......####..........####....", "......###....######..#####......"]
    report = responsiveness([np.array([[x == "#" for x in row] for row in rows])], frame_rate=1)
    # The model starts 2 s after the user's first turn, and 1 s before the end of the second.
    assert report == {"recordings": 1, "responses": 2, "median_latency_seconds": 0.5, "talking_over": 0.25}


def talk(tone_calls, *flags, cwd):
    models = f"--checkpoint={tone_calls / 'dialogue'}", f"--vocoder={tone_calls / 'voice'}", f"--encoder={MIMI}"
    call("talk", *models, *flags, cwd=cwd)


def test_full_duplex_bench_gets_an_output_beside_each_input_and_loses_no_other(tone_calls, tmp_path, capsys):
    for example in ("pause/1", "pause/2"):
        (tmp_path / example).mkdir(parents=True)
        for name in ("input.wav", "context.wav"):
            shutil.copy(tone_calls / "calls/0.wav", tmp_path / example / name)
    talk(tone_calls, "--input=.", cwd=tmp_path)
    assert json.loads(capsys.readouterr().out)["recordings"] == 2
    assert [soundfile.info(path).duration for path in tmp_path.rglob("output.wav")] == [6, 6]
    (tmp_path / "pause/2/output.wav").write_bytes(b"another model's")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"output\.wav is in the way"):
        talk(tone_calls, "--input=.", "--seed=1", cwd=tmp_path)
    assert snapshot(tmp_path) == before


def test_an_answer_never_replaces_its_recording(tone_calls, tmp_path):
    shutil.copy(tone_calls / "calls/0.wav", tmp_path)
    before = snapshot(tmp_path)
    for output, message in (("0.wav", "replace an input"), (".", "in the way")):
        with pytest.raises(UserError, match=message):
            talk(tone_calls, "--input=0.wav", f"--output={output}", cwd=tmp_path)
    assert snapshot(tmp_path) == before
