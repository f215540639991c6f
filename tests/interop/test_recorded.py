"""What a fairseq checkpoint records decides, and what it does not record is never guessed."""

import logging
import shutil
import struct
import zipfile

import numpy as np
import pytest
import soundfile

import unitjax
from tests.support import AUDIO, DIALOGUE, FIXTURES, run
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.data.formats.audio import filterbank
from unitjax.data.formats.manifest import Manifest
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.interop import transformer
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.wav2vec import read_encoder
from unitjax.tasks.loading import export, read_checkpoint
from unitjax.tasks.registry import find

PAIRS = FIXTURES / "pairs"
TRANSLATION, SPEECH = PAIRS / "transformer_postnorm.pt", FIXTURES / "speech2text/s2t_transformer.pt"
UNITS = FIXTURES / "speech2unit/s2ut_transformer.pt"


def edited(source, folder, **strings):
    """A copy of a checkpoint with whole strings of its pickle replaced."""

    def pickled(text):
        return b"X" + struct.pack("<I", len(text)) + text.encode()

    with zipfile.ZipFile(source) as original, zipfile.ZipFile(folder / source.name, "w") as copy:
        for name in original.namelist():
            content = original.read(name)
            for old, new in strings.items() if name.endswith("data.pkl") else ():
                assert pickled(old) in content
                content = content.replace(pickled(old), pickled(new))
            copy.writestr(name, content)
    return folder / source.name


def task_of(path):
    checkpoint = read_checkpoint(path)
    return find(checkpoint.manifest["task"]).task.restore(checkpoint, Backend())


@pytest.fixture
def cases(real_data):
    if not (real_data.parent / "cases").is_dir():
        pytest.skip("UNITJAX_TEST_DATA has no cases folder")
    return real_data.parent / "cases"


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (TRANSLATION, "translation", "translation_multi_simple_epoch"),
        (TRANSLATION, "translation", "translation_from_pretrained_bart"),
        (TRANSLATION, "transformer", "fconv"),
        (TRANSLATION, "transformer", "transformer_align"),
        (SPEECH, "s2t_transformer", "s2t_conformer"),
        (SPEECH, "s2t_transformer", "xm_transformer"),
        (SPEECH, "speech_to_text", "simul_speech_to_text"),
        (UNITS, "s2ut_transformer", "s2spect_transformer"),
        (DIALOGUE / "mono.pt", "speech_dlm", "lstm_lm"),
    ],
)
def test_another_task_or_architecture_is_refused_by_name_with_those_that_exist(tmp_path, source, old, new):
    with pytest.raises(UserError, match=f" {new}, which is not among .*speech_dlm.*s2ut_transformer"):
        unitjax.load(edited(source, tmp_path, **{old: new}))


def test_dgslm_loads_under_an_old_task_name_and_encoders_are_told_apart(tmp_path):
    old = edited(DIALOGUE / "dlm5.pt", tmp_path, speech_dlm_task="multichannel_language_modeling")
    assert read_checkpoint(old, DIALOGUE / "bin").manifest["task"] == "dialogue"
    with pytest.raises(UserError, match="is an audio encoder"):
        unitjax.load(AUDIO / "hubert.pt")
    with pytest.raises(UserError, match="its architecture is data2vec_audio"):
        read_encoder(str(edited(AUDIO / "hubert.pt", tmp_path, hubert="data2vec_audio")), None)


@pytest.mark.parametrize(("source", "data"), [(DIALOGUE / "dlm5.pt", DIALOGUE / "bin"), (TRANSLATION, PAIRS / "bin")])
def test_the_number_of_heads_is_not_guessed(source, data):
    checkpoint = FairseqCheckpoint(source)
    del checkpoint.settings["decoder_attention_heads"]
    with pytest.raises(UserError, match="does not record decoder_attention_heads"):
        find(checkpoint.task()).task.from_fairseq(checkpoint, data)


def test_a_direction_comes_from_the_file_the_user_the_sizes_or_the_names_but_never_the_alphabet(tmp_path):
    with pytest.raises(UserError, match="records that it translates de to en"):
        unitjax.load(TRANSLATION, PAIRS / "bin", source_lang="en")
    with pytest.raises(UserError, match="this is a dialogue model"):
        export(DIALOGUE / "dlm5.pt", tmp_path / "out", data=DIALOGUE / "bin", languages=("en", None))
    path = edited(TRANSLATION, tmp_path, source_lang="unset", target_lang="unset")

    def direction(*languages):
        return "-".join(read_checkpoint(path, None, languages or (None, None)).manifest["assets"]["languages"])

    with pytest.raises(UserError, match="needs its dictionaries"):
        direction()
    for theirs, ours in (("de", "zu"), ("en", "en")):
        shutil.copy(PAIRS / f"raw/dict.{theirs}.txt", tmp_path / f"dict.{ours}.txt")
    assert direction() == "zu-en"
    shutil.copy(PAIRS / "raw/dict.de.txt", tmp_path / "dict.af.txt")
    with pytest.raises(UserError, match=r"may be af-en or zu-en\. Give source_lang"):
        direction()
    assert direction("zu", None) == direction("zu", "en") == "zu-en"
    (tmp_path / "test.zu-en.zu.idx").touch()
    assert direction() == "zu-en" and direction("af", None) == "af-en"


def test_an_unrecorded_direction_is_asked_for_and_then_gives_fairseqs_loss(cases, tmp_path):
    path, text = cases / "direction/model/checkpoint_last.pt", cases / "direction/text"
    with pytest.raises(UserError, match="may be de-en or en-de"):
        unitjax.load(path, text)
    assert unitjax.load(path, cases / "direction/testonly").config.data.source_lang == "en"
    run("convert", f"--checkpoint={path}", "--source-lang=en", f"--output={tmp_path / 'out'}")
    model = unitjax.load(tmp_path / "out", precision="float32")
    assert model.evaluate(text, beam=1, max_len_a=0, max_len_b=1)["nll"] == pytest.approx(3.82387, abs=1e-4)


def test_a_model_that_needs_language_tokens_is_refused(cases):
    with pytest.raises(UserError, match="task translation_multi_simple_epoch"):
        unitjax.load(cases / "multilingual/model.pt", cases / "multilingual/bin")


def test_a_model_of_8_khz_audio_gives_fairseqs_loss_and_outputs(cases):
    model = unitjax.load(cases / "rate/checkpoint_last.pt", cases / "rate/data", precision="float32")
    scores = model.evaluate(cases / "rate/data", "dev", max_len_a=0, max_len_b=24)
    assert (scores["nll"], scores["exact"]) == pytest.approx((0.17598, 100 * 43 / 60), abs=1e-4)


def test_audio_is_resampled_only_to_a_rate_that_is_stated_or_that_a_run_of_ours_used(tmp_path):
    folder = shutil.copytree(SPEECH.parent, tmp_path / "data")
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 4000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")

    def is_at_own_rate(task):
        features = task.utterances([Manifest.of([tmp_path / "a.wav"], "audio")]).parts[0].read(0, 0)
        return np.allclose(features, filterbank(samples, 8000, 80), atol=1e-4)

    def trained(parent):
        config = unitjax.load_config("speech_to_text", {"data.path": folder})
        return type(parent_task)(config, parent_task.gather_assets(config, parent), Backend())

    (folder / "config.yaml").write_text("")
    parent_task = task_of(folder / SPEECH.name)
    assert is_at_own_rate(parent_task) and is_at_own_rate(trained(parent_task.assets))
    assert not is_at_own_rate(trained(None)) and "own_rate" not in trained(None).assets
    (folder / "config.yaml").write_text("sample_rate: 16000")
    assert not is_at_own_rate(task_of(folder / SPEECH.name)) and not is_at_own_rate(trained(parent_task.assets))
    (folder / "config.yaml").write_text("sample_rate: 8000")
    stated = task_of(folder / SPEECH.name).assets
    (folder / "config.yaml").write_text("")
    assert trained(stated).frontend.rate == 8000


def test_the_checkpoint_and_not_a_default_says_how_many_features_there_are(tmp_path):
    folder = shutil.copytree(UNITS.parent, tmp_path / "data")
    (folder / "config.yaml").write_text("")
    assert task_of(folder / UNITS.name).frontend.width == 24
    (folder / "config.yaml").write_text("input_feat_per_channel: 80")
    with pytest.raises(UserError, match=r"sets input_feat_per_channel to 80, but .* was trained with 24"):
        task_of(folder / UNITS.name)


@pytest.mark.parametrize(
    ("bins", "stated"), [(8, {}), (8, {"input_channels": 3}), (24, {"input_feat_per_channel": 24})]
)
def test_deltas_count_once_wherever_fairseq_counted_them(bins, stated):
    checkpoint, settings = FairseqCheckpoint(UNITS), SpeechConfig(transforms={"*": ["delta_deltas"]}, **stated)
    checkpoint.settings["input_feat_per_channel"] = bins
    assert transformer.input_layout(checkpoint, settings, "c.yaml") == {
        "input_feat_per_channel": 8,
        "input_channels": 1,
    }


def test_the_recorded_ranges_and_speakers_of_text_to_units_decide(real_data, tmp_path):
    folder = shutil.copytree(real_data.parent / "reference/text2unit", tmp_path / "data", copy_function=shutil.copyfile)
    yaml = folder / "config_prosody.yaml"
    yaml.write_text(yaml.read_text().replace("pitch_max: 6.6", "pitch_max: 9.6"))
    (folder / "speakers.txt").write_text("spk_a\nspk_b\nspk_c\n")
    assert task_of(folder / "prosody.pt").settings.span("pitch")[1] == pytest.approx(6.6086, abs=1e-4)
    assert task_of(folder / "speaker_id.pt").assets["speakers"] == ["spk_b", "spk_a", "spk_c"]


@pytest.mark.parametrize(
    ("source", "text", "dictionaries"),
    [(TRANSLATION, PAIRS / "raw", PAIRS / "raw"), (DIALOGUE / "dlm5.pt", DIALOGUE / "text", DIALOGUE / "bin")],
    ids=["translation", "dialogue"],
)
def test_convert_names_its_dictionaries_and_notices_another_order(tmp_path, caplog, source, text, dictionaries):
    folder = shutil.copytree(text, tmp_path / "data")
    caplog.set_level(logging.INFO, "unitjax")
    for step in (1, -1):
        for path in dictionaries.glob("dict.*"):
            (folder / path.name).write_text("".join(path.read_text().splitlines(keepends=True)[::step]))
        export(source, tmp_path / str(step), data=folder)
        assert str(folder / path.name) in caplog.text and ("worse than guessing" in caplog.text) == (step == -1)
