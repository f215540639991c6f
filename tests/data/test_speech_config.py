import numpy as np
import pytest

from tests.support import FIXTURES, read_json
from unitjax import UserError
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.multitask import Multitask
from unitjax.data.formats.speech_config import SpeechConfig, SpeechToUnitConfig
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model
from unitjax.data.frontend import read_statistics

FOLDER = FIXTURES / "speech_config"
EXPECTED = read_json(FOLDER / "expected.json")


def in_folder(value):
    if isinstance(value, dict):
        return {key: in_folder(each) for key, each in value.items() if each is not None}
    return value.replace("{DIR}", str(FOLDER)) if isinstance(value, str) else value


@pytest.mark.parametrize("name", [name for name in EXPECTED if "multitask" not in name])
def test_properties_and_transforms_are_the_originals(name):
    case = EXPECTED[name]
    config = (SpeechConfig if case["class"] == "S2TDataConfig" else SpeechToUnitConfig).load(FOLDER / name)
    ours = {key: getattr(config, key, None) for key in case["properties"]}
    ours |= {key: ours[key].model_dump(exclude_unset=True) for key in ("pre_tokenizer", "bpe_tokenizer")}
    ours |= {"global_cmvn_stats_npz": config.global_cmvn.stats_npz_path, "standardize_audio": config.standardizes}
    expected = case["properties"] | case.get("corrected", {})
    assert in_folder(ours) == {"pre_tokenizer": {}, "bpe_tokenizer": {}} | in_folder(expected)
    for choice in case["feature_transforms"]:
        assert config.feature_transforms(choice["split"], training=choice["is_train"]) == (choice["transforms"] or [])


def test_each_task_has_its_own_settings_and_schedule(tmp_path):
    with pytest.raises(UserError, match="line 18: loss_weight_decay_steps must be greater than 0"):
        Multitask(FOLDER / "multitask_decay.yaml")
    (tmp_path / "assets").symlink_to(FOLDER / "assets")
    for name in ("multitask_fixed.yaml", "multitask_decay.yaml"):
        (tmp_path / name).write_text((FOLDER / name).read_text().partition("zero_steps")[0])
        multitask = Multitask(tmp_path / name)
        assert list(multitask.tasks) == [each for each in EXPECTED[name]["task_order"] if each != "zero_steps"]
        for key, task in multitask.tasks.items():
            expected = EXPECTED[name]["tasks"][key]
            weights, symbols, criterion = (expected.pop(part) for part in ("loss_weight", "tgt_dict", "criterion_cfg"))
            del criterion["kind"]
            assert {each: getattr(task, each) for each in expected | criterion} == expected | criterion
            assert {step: task.weight(np.int64(step)) for step in weights} == pytest.approx(weights)
            path = multitask.dictionary_path(key)
            assert (Dictionary.load(path).symbols if path.exists() else None) == symbols


@pytest.mark.parametrize("text", ["", "transforms:\nglobal_cmvn:\n", "\ufeff# nothing\r\n\r\nSample_Rate: 16000\r\n"])
def test_empty_files_and_keys_mean_the_defaults(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    assert SpeechConfig.load(tmp_path / "c.yaml").model_dump() == SpeechConfig().model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shuffle: true\nhub: !!python/object/apply:os.getcwd []", "line 2: not plain YAML"),
        ("bpe_tokenizer:\n  bpe: fastbpe", "line 2: bpe_tokenizer.bpe cannot be 'fastbpe'"),
        ("transforms:\n  _train:\n  - noise", "line 2: .* cannot be 'noise'"),
        ("waveform_transforms: {_train: [noiseaugment]}", "waveform_transforms is not supported"),
        ("shuffle: true\nshuffle: false", "line 2: shuffle stands twice"),
        (
            "a: &a [1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 8}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "too large",
        ),
        ("[" * 5000, "not plain YAML"),
        ("- a list", "key: value"),
    ],
    ids=range(8),
)
def test_what_is_wrong_or_unsupported_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        SpeechConfig.load(tmp_path / "c.yaml")


def test_a_number_in_exponent_form_is_a_number_and_a_dead_dictionary_is_not_another_tasks(tmp_path):
    (tmp_path / "dict.txt").touch()
    (tmp_path / "m.yaml").write_text("a: {loss_weight_min: 1e-4, dict: /gone/a/dict.txt}\nb: {}")
    multitask = Multitask(tmp_path / "m.yaml")
    assert multitask.tasks["a"].loss_weight_min == 1e-4 and not multitask.dictionary_path("a").exists()
    with pytest.raises(UserError, match="line 2: the task b needs a dict"):
        multitask.dictionary_path("b")


def test_published_files_load_and_find_their_assets_beside_them(real_data):
    folder = real_data / "streamspeech"
    assert len(read_statistics(SpeechToUnitConfig.load(folder / "config_gcmvn.yaml"), folder)["std"]) == 80
    assert [len(Multitask(folder / f"config_{name}.yaml").tasks) for name in ("unity", "mtl_asr_st_ctcst")] == [1, 3]
    folder = real_data / "speechlm/covost_en_de"
    config = SpeechConfig.load(folder / "config_large_ende.yaml")
    tokenizer = Tokenizer(config.pre_tokenizer, config.bpe_tokenizer, embedded_model(config.bpe_tokenizer, folder))
    dictionary, text = Dictionary.load(folder / config.vocab_filename), "Wenn Wasser knapp ist, sparen Sie es."
    assert config.standardizes and tokenizer.decode(tokenizer.encode(text, dictionary), dictionary) == text
