import functools
import shutil

import jax
import numpy as np
import pytest

import unitjax
from tests.support import FIXTURES, read_json, read_jsonl, run
from tests.tasks.sequence_support import assert_same_hypotheses, batch_of, close, forward
from unitjax import UserError
from unitjax.tasks.loading import read_checkpoint
from unitjax.tasks.speech_to_text.flags import Preparation
from unitjax.tasks.speech_to_text.task import SpeechToText

TEXT, UNITS = FIXTURES / "speech2text", FIXTURES / "speech2unit"
CHECKPOINTS = {TEXT: "s2t_transformer.pt", UNITS: "s2ut_transformer.pt"}


@functools.cache
def model(folder):
    return unitjax.load(folder / CHECKPOINTS[folder], precision="float32")


def features(folder):
    return [folder / f"features/utt{index}.npy" for index in range(6)]


def with_settings(tmp_path, yaml, **changes):
    """The reference model under another YAML file."""
    folder = shutil.copytree(TEXT, tmp_path / "data")
    (folder / "config.yaml").write_text(yaml)
    return unitjax.load(folder / CHECKPOINTS[TEXT], precision="float32"), folder


def assert_same_batch(ours, theirs):
    close(ours["source"], theirs["net_input.src_tokens"])
    assert np.array_equal(ours["source_lengths"], theirs["net_input.src_lengths"])
    assert np.array_equal(ours["previous"][:, 0], theirs["net_input.prev_output_tokens"])
    assert np.array_equal(ours["target"][:, 0], theirs["target"])


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=["text", "units"])
def test_a_batch_gives_the_outputs_and_losses_that_fairseq_gives_each_row_alone(folder):
    recorded, expected, task = np.load(folder / "batch.npz"), np.load(folder / "forward.npz"), model(folder).task
    assert_same_batch(batch_of(model(folder), folder, "test_zip", recorded["id"]), recorded)
    batch = batch_of(model(folder), folder, "test", range(6))
    encoded, logits, heads = forward(model(folder), batch)
    assert len(heads) == 3 * (folder == UNITS)
    for row in range(6):
        assert encoded.lengths[row] == expected[f"alone.{row}.encoder_lengths"]
        outputs = {"encoder_out": encoded.output, "logits": logits} | {
            f"{name}.logits": x for name, (x, _) in heads.items()
        }
        for name, ours in outputs.items():
            theirs = expected[f"alone.{row}.{name}"]
            close(ours[row, 0, : len(theirs)], theirs)

    sums, counts = jax.device_get(
        jax.jit(lambda p: (task.sums(p, batch, None), task.counts(batch)))(model(folder).params)
    )
    for case in read_json(folder / "losses.json")["cases"]:
        for row, alone in enumerate(case["alone"] if case["label_smoothing"] else []):
            own, own_counts = jax.tree.map(lambda x, row=row: x[row], (sums, counts))
            total = task.loss(own, own_counts, np.int32(case.get("num_updates", 0))) * alone["ntokens"]
            close([total, own[""]["nll"]], [alone.get("total_loss") or alone["loss"], alone["nll_loss"]])
            for name, theirs in alone.get("multitask", {}).items():
                close(
                    [own[name]["loss"], own[name].get("error_rate", 0) / 100],
                    [theirs["loss"], theirs.get("c_errors", 0)],
                )


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=["text", "units"])
def test_beam_search_gives_fairseqs_hypotheses(folder):
    for case in read_json(folder / "beam.json")["cases"][::2]:
        found = model(folder).beam_search(features(folder), **case["settings"])
        assert_same_hypotheses(model(folder), found, case["alone"])


def test_a_leading_tag_and_global_statistics_give_fairseqs_batch_and_the_tag_is_forced(tmp_path):
    tagged, folder = with_settings(tmp_path, (TEXT / "config_lang_tag.yaml").read_text())
    recorded = np.load(TEXT / "batch_lang_tag.npz")
    assert_same_batch(batch_of(tagged, folder, "test", recorded["id"]), recorded)
    english, welsh = tagged.beam_search([{"audio": features(TEXT)[0], "tgt_lang": x} for x in ("en", "cy")], 4)
    assert english[0].token_scores[0] != welsh[0].token_scores[0] and "<lang" not in english[0].text
    with pytest.raises(UserError, match=r"Input 1: 'fr' is not among the model's languages: en, cy"):
        tagged.generate([{"audio": features(TEXT)[0], "tgt_lang": "fr"}])


@pytest.mark.parametrize(
    ("style", "previous", "target"),
    [
        ("prepend_bos_and_append_tgt_lang_tag", [14, 0, 4, 5, 4], [0, 4, 5, 4, 14]),
        ("prepend_tgt_lang_tag_as_bos", [14, 4, 5, 4, 1], [4, 5, 4, 2, 1]),
    ],
)
def test_the_other_tags_shape_the_targets_and_the_search_scores_them_as_training_does(
    tmp_path, style, previous, target
):
    tagged, folder = with_settings(tmp_path, f"{style}: true")
    batch = batch_of(tagged, folder, "test", [0])
    assert [batch[name][0, 0, :5].tolist() for name in ("previous", "target")] == [previous, target]
    log_probs = jax.nn.log_softmax(forward(tagged, batch)[1][0, 0, :5])[np.arange(5), target]
    inputs = [{"audio": features(TEXT)[0], "tgt_lang": "en"}]
    ((found,),) = tagged.beam_search(inputs, 1, ["ash birch ash"], max_len_a=0, max_len_b=3 + (target[0] == 0))
    close(found.token_scores, log_probs[np.array(target) != 1])


def test_auxiliary_faults_are_named(tmp_path):
    folder = shutil.copytree(UNITS, tmp_path / "data")
    task, data = model(UNITS).task, model(UNITS)._data(folder)
    assert model(UNITS).evaluate(folder, "test", beam=4)["auxiliary"]["decoder_target_ctc"]["unalignable"] == 1
    words = folder / "target_word/test.tsv"
    words.write_text(words.read_text().replace("utt4", "other"))
    with pytest.raises(UserError, match=r"has no id utt4, which .*test\.tsv, line 6 needs"):
        task.open(data, "test", training=True)
    shutil.copy(UNITS / "target_word/test.tsv", words)
    settings = folder / "config_multitask.yaml"
    settings.write_text(settings.read_text().replace("loss_weight: 1.6", "zero_infinity: false"))
    with pytest.raises(UserError, match="line 4: too short for its decoder_target_ctc"):
        unitjax.load(folder / CHECKPOINTS[UNITS]).task.open(data, "test", training=True)
    settings.unlink()
    assert not any(name.startswith("auxiliary") for name in read_checkpoint(folder / CHECKPOINTS[UNITS]).params)


def test_preprocess_builds_the_missing_dictionaries_with_tags(tmp_path):
    folder = shutil.copytree(TEXT, tmp_path / "data")
    (folder / "dict.txt").unlink()
    (folder / "multi.yaml").write_text("again: {dict: again/dict.txt, data: ., bpe_tokenizer: {bpe: characters}}")
    config = unitjax.load_config("speech_to_text", {"data.path": folder})
    with pytest.raises(UserError, match="preprocess --task=speech_to_text"):
        SpeechToText.gather_assets(config, None)
    list(
        Preparation(splits=("test",), config_yaml="config_lang_tag.yaml", multitask_config_yaml="multi.yaml").run(
            folder
        )
    )
    assert (folder / "dict.txt").read_text().endswith("<lang:cy> 1\n<lang:en> 1\n")
    assert "\na " in "\n" + (folder / "again/dict.txt").read_text(encoding="utf-8")


@pytest.mark.slow
def test_several_units_a_step_with_speakers_and_every_kind_of_task_learn_and_stand_alone(tmp_path):
    folder = shutil.copytree(UNITS, tmp_path / "data")
    (folder / "speakers").mkdir()
    np.save(folder / "speakers/one.npy", np.arange(3.0))
    (folder / "speakers/test.tsv").write_text("id\tspeaker_embed\n" + "".join(f"utt{n}\tone.npy\n" for n in range(6)))
    (folder / "config.yaml").write_text((UNITS / "config.yaml").read_text() + "target_speaker_embed: speakers\n")
    (folder / "multi.yaml").write_text(
        "a: {decoder_type: ctc, dict: source_letter/dict.txt, data: source_letter}\n"
        "b: {dict: target_word/dict.txt, data: target_word, decoder_layer: 2,\n"
        "    decoder_args: {decoder_layers: 1, decoder_embed_dim: 8, decoder_ffn_embed_dim: 8}}"
    )
    data = {"path": folder, "train_subset": "test", "valid_subset": None, "multitask_config_yaml": "multi.yaml"}
    sizes = {"n_frames_per_step": 2, "encoder_layers": 1, "decoder_layers": 1}
    changes = {"data": data, "model": sizes, "train.max_update": 120, "optimizer.warmup_updates": 10}
    unitjax.fit(unitjax.load_config("speech_to_unit", changes), tmp_path / "run")
    shutil.rmtree(folder / "source_letter")
    run("generate", "--checkpoint=run", "--input=data/test.tsv", "--output=out", cwd=tmp_path)
    rows = [line.split("\t")[3].split() for line in (UNITS / "test.tsv").read_text().splitlines()[1:]]
    assert [line["unit"].split() for line in read_jsonl(tmp_path / "out")] == [x[: len(x) // 2 * 2] for x in rows]


def test_inputs_that_no_transform_names_are_normalised_as_in_training(tmp_path):
    yaml = (TEXT / "config.yaml").read_text()
    by_split, _ = with_settings(tmp_path, yaml[: yaml.index("transforms:")] + "transforms: {train: [utterance_cmvn]}")
    ours, expected = (each._sources(features(TEXT), None, None).parts[0].read(0, 0) for each in (by_split, model(TEXT)))
    assert np.array_equal(ours, expected) and abs(ours.mean()) < 1e-5


def test_targets_that_the_dictionary_mostly_lacks_are_refused(tmp_path):
    (tmp_path / "test.tsv").write_text(f"id\taudio\ttgt_text\na\t{features(TEXT)[0]}\tFOO BAR\n")
    with pytest.raises(UserError, match=r"line 2: dict.txt lacks 'FOO', 'BAR'"):
        model(TEXT).evaluate(tmp_path, "test")
