"""Speech runs that start from another model, or that meet bad rows and fairseq's own YAML files."""

import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import soundfile

import unitjax
from tests.support import FIXTURES, read_jsonl, weights
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.cli import main
from unitjax.data.formats.dictionary import PAD
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.tasks.loading import read_checkpoint
from unitjax.tasks.speech_to_text.task import SpeechToText
from unitjax.tasks.speech_to_unit.task import SpeechToUnit

TEXT, UNITS = FIXTURES / "speech2text", FIXTURES / "speech2unit"


def new_task(folder):
    config = unitjax.load_config("speech_to_text", {"data.path": folder})
    return SpeechToText(config, SpeechToText.gather_assets(config, None), Backend())


def fine_tuning(parent, folder, **data):
    manifest = read_checkpoint(parent).manifest
    data |= {"path": folder, "train_subset": "test", "valid_subset": None, "num_batch_buckets": 1}
    train = {"finetune_from_model": str(parent), "max_update": 1, "log_interval": 1}
    changes = {"data": data, "model": manifest["config"]["model"], "train": train}
    return unitjax.load_config(manifest["task"], changes | {"optimizer": {"lr": 0, "warmup_init_lr": 0}})


def test_fine_tuning_takes_a_new_tokenizer_with_its_dictionary_and_keeps_the_rows_of_shared_symbols(tmp_path):
    folder, parent = shutil.copytree(TEXT, tmp_path / "data"), TEXT / "s2t_transformer.pt"
    (folder / "config.yaml").write_text("vocab_filename: letters.txt\nbpe_tokenizer: {bpe: characters}")
    with pytest.raises(UserError, match=r"another bpe_tokenizer .* letters\.txt"):
        unitjax.fit(fine_tuning(parent, folder), tmp_path / "run")
    symbols = [*"abcdefghijklmnopqrstuvwxyz\u2581", "birch"]
    (folder / "letters.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols), encoding="utf-8")
    (folder / "features/utt3.npy").write_bytes(b"")  # and a bad row does not end the run
    unitjax.fit(fine_tuning(parent, folder), tmp_path / "run")
    task = unitjax.load(tmp_path / "run").task
    assert task.decode(task.encode("ash oak")) == "ash oak"
    old_row = 4 + [line.split()[0] for line in (TEXT / "dict.txt").read_text().splitlines()].index("birch")
    before, after = read_checkpoint(parent).params["decoder.embedding"], weights(tmp_path / "run")["decoder.embedding"]
    np.testing.assert_array_equal(after[[0, 1, 2, 3, -1]], before[[0, 1, 2, 3, old_row]])
    assert len(np.unique(after, axis=0)) == len(symbols) + 4
    assert np.isfinite(read_jsonl(tmp_path / "run/metrics.jsonl")[0]["loss"])


def test_a_parent_that_has_every_symbol_keeps_its_dictionaries_and_an_auxiliary_task_may_get_new_ones(tmp_path):
    folder, path = shutil.copytree(UNITS, tmp_path / "data"), UNITS / "s2ut_transformer.pt"
    letters, words = folder / "source_letter/dict.txt", folder / "target_word/dict.txt"
    letters.write_text("".join(letters.read_text().splitlines(keepends=True)[::-1]))
    words.write_text("novel 1\n" + words.read_text())
    config, parent = fine_tuning(path, folder, multitask_config_yaml="config_multitask.yaml"), read_checkpoint(path)
    earlier = parent.manifest["assets"]
    task = SpeechToUnit(config, SpeechToUnit.gather_assets(config, SpeechToUnit.inherit(config, earlier)), Backend())
    changed = {
        name: text for name, text in task.assets["dictionaries"].items() if text != earlier["dictionaries"][name]
    }
    assert set(changed.values()) == {words.read_text()}
    task.adapt(parent)
    task.abstract_model.check(parent.params, "the parent")


@pytest.mark.parametrize("size", [10, 50])
def test_fine_tuning_refuses_another_number_of_units(tmp_path, size):
    with pytest.raises(UserError, match=f"target_code_size is {size}, but fine-tuning keeps its parent's 20 units"):
        unitjax.fit(fine_tuning(UNITS / "s2ut_transformer.pt", UNITS, target_code_size=size), tmp_path / "run")


def write_corpus(folder, names, frames=None):
    np.save(folder / "good.npy", np.ones((20, 80)))
    np.save(folder / "nan.npy", np.full((20, 80), np.nan))
    np.save(folder / "empty.npy", np.ones((0, 80)))
    soundfile.write(folder / "empty.wav", np.zeros(0), 16000)
    soundfile.write(folder / "nan.wav", np.full(3440, np.nan), 16000, "FLOAT")
    (folder / "cut.wav").write_bytes(b"RIFF")
    (folder / "dict.txt").write_text("a 1\n")
    (folder / "config.yaml").write_text("")
    rows = (f"{number}\t{name}\ta\t{frames}\n" for number, name in enumerate(names))
    (folder / "train.tsv").write_text(f"id\taudio\ttgt_text\t{'n_frames' if frames else 'other'}\n" + "".join(rows))
    return new_task(folder)


@pytest.mark.parametrize("frames", [20, None])
@pytest.mark.parametrize("row", [0, 1], ids=["sampled", "unsampled"])
@pytest.mark.parametrize("name", ["nan.npy", "empty.npy", "empty.wav", "nan.wav", "cut.wav"])
def test_a_bad_training_row_is_named_and_counts_for_nothing(tmp_path, caplog, name, row, frames):
    task = write_corpus(tmp_path, [name if number == row else "good.npy" for number in range(30)], frames)
    source = task.source(task.config.data, "train", training=True)
    batches = [source.examples.read(batch.indices, batch.width, 0) for batch in source.plan]
    assert sum((batch["target"] != PAD).sum() for batch in batches) == 29 * 2
    assert all(np.isfinite(batch["source"]).all() for batch in batches)
    assert f"train.tsv, line {row + 2}" in caplog.text and "1 of 30" in caplog.text


def test_bad_rows_are_not_left_out_of_a_score_nor_when_they_are_most_rows_or_the_disk_is_gone(tmp_path):
    task = write_corpus(tmp_path, ["good.npy", "nan.npy", "good.npy"])
    with pytest.raises(UserError, match=r"line 3: .*not finite"):
        task.source(task.config.data, "train", training=False)
    examples = task.source(task.config.data, "train", training=True).examples
    (tmp_path / "good.npy").unlink()
    with pytest.raises(UserError, match="does not exist"):
        examples.read(np.array([0]), 20, 0)
    with pytest.raises(UserError, match="too many to leave out"):
        write_corpus(tmp_path, ["good.npy", "nan.npy", "nan.npy"]).source(task.config.data, "train", training=True)


def test_transforms_beside_use_audio_input_are_not_applied_as_in_fairseq(tmp_path):
    samples = np.linspace(0, 0.5, 400, dtype=np.float32)
    soundfile.write(tmp_path / "ramp.wav", samples, 16000, "FLOAT")
    write_corpus(tmp_path, ["ramp.wav"])
    (tmp_path / "config.yaml").write_text("use_audio_input: true\ntransforms: {'*': [global_cmvn, delta_deltas]}")
    task = new_task(tmp_path)
    arrays = task.open(task.config.data, "train", training=True).sources.read(np.array([0]), 400, 0)
    np.testing.assert_array_equal(arrays["source"], samples[None, :, None])


def test_transforms_and_feature_transforms_both_apply_as_in_fairseq(tmp_path):
    (tmp_path / "c.yaml").write_text("transforms: {'*': [utterance_cmvn]}\nfeature_transforms: {_train: [specaugment]}")
    settings = SpeechConfig.load(tmp_path / "c.yaml")
    assert settings.feature_transforms("train", training=True) == ["utterance_cmvn", "specaugment"]
    assert settings.feature_transforms("dev", training=False) == ["utterance_cmvn"]


def test_a_model_too_large_for_the_memory_is_refused_before_anything_is_allocated(tmp_path):
    config = write_corpus(tmp_path, ["good.npy"]).config
    model = dataclasses.replace(config.model, decoder_embed_dim=2**20)
    with pytest.raises(UserError, match=r"Out of memory: .* Choose a smaller model"):
        unitjax.fit(dataclasses.replace(config, model=model), tmp_path / "run")


@pytest.mark.parametrize("library", [np, jnp], ids=["numpy", "jax"])
def test_commands_recognise_a_failed_allocation(library):
    with pytest.raises((MemoryError, RuntimeError)) as caught:
        np.asarray(library.zeros((2**25, 2**25), np.uint8))  # more than can be addressed
    assert main._is_out_of_memory(caught.value) and not main._is_out_of_memory(KeyError("memory"))
