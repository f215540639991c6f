"""Speech to units and text to units learn their units' identity from the data, and pass it on."""

import json
import shutil

import numpy as np
import pytest

import unitjax
from tests.support import FIXTURES, VOCODER
from unitjax import UserError
from unitjax.backend.plain import Backend
from unitjax.data import generated
from unitjax.data.formats.units import Units
from unitjax.tasks import registry
from unitjax.tasks.base import manifest
from unitjax.tasks.sequence_flags import SpeechGeneration
from unitjax.tasks.text_to_unit.flags import Prosody
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run

CASES = {
    "speech_to_unit": (generated.speech, SpeechGeneration(beam=1, max_len_a=0, max_len_b=2)),
    "text_to_unit": (generated.aligned_units, Prosody()),
}


@pytest.mark.parametrize("name", CASES)
def test_the_identity_goes_from_the_folder_into_outputs_and_other_units_are_refused(tmp_path, name):
    corpus, options = CASES[name]
    folder = shutil.copytree(corpus(), tmp_path / "data")
    config = unitjax.load_config(name, {"data.path": folder, "data.train_subset": "test", "data.valid_subset": None})

    def prepared(saved=None, parent=None):
        with Run(tmp_path / "run") as run:
            run.saved = saved
            return registry.find(name).task.for_training(config, Backend(), run, parent)

    unaware = manifest(config, prepared().task.assets)
    Units(frame_rate=25, silent_units=(0,)).write(folder)
    task, *_, example = prepared(unaware)  # a run from before the file was there resumes, and learns it
    zeros = {key: np.zeros(x.shape, x.dtype) for key, x in task.abstract_model.shapes.items()}
    checkpoint = Checkpoint("the model", manifest(config, task.assets), zeros)
    model = registry.find(name).model([task.restore(checkpoint, Backend())], [checkpoint])
    (tmp_path / "in.tsv").write_text("\n".join(example.splitlines()[:2]))
    (record,) = map(json.loads, model.output_lines(tmp_path / "in.tsv", options))
    assert record["about_units"] == {"frame_rate": 25, "silent_units": [0]}

    Units(frame_rate=50).write(folder)
    for meeting in (
        lambda: unitjax.load_vocoder(VOCODER).vocode(record),
        model.evaluate,
        lambda: prepared(checkpoint.manifest),
        lambda: prepared(parent=checkpoint),
    ):
        with pytest.raises(UserError, match="differ in frame rate"):
            meeting()


def test_a_fairseq_file_takes_the_units_file_beside_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "speech2unit", tmp_path / "data")
    Units(frame_rate=25).write(folder)
    assert unitjax.load(folder / "s2ut_transformer.pt").units.frame_rate == 25
