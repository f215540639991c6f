"""python -m experiments.digits --recordings=recordings.zip

Speech to text, and speech to units with a CTC task, on the Free Spoken Digit Dataset. The audio stays in its zip.
"""

import dataclasses
import json
import time
import zipfile
from pathlib import Path

import numpy as np
import tyro

import unitjax
from unitjax.data.formats.manifest import table_text
from unitjax.tasks.speech_to_text.flags import Preparation

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
UNITS = np.random.default_rng(0).integers(50, size=(len(WORDS), 12))
SETTINGS = """\
sample_rate: 8000
input_feat_per_channel: 40
transforms: {_train: [utterance_cmvn, specaugment], "*": [utterance_cmvn]}
specaugment: {time_warp_W: 4, freq_mask_N: 1, freq_mask_F: 8, time_mask_N: 1, time_mask_T: 10, time_mask_p: 0.2}
"""
MULTITASK = "letters: {decoder_type: ctc, dict: letters/dict.txt, data: letters, encoder_layer: 2, loss_weight: 0.5}"


@dataclasses.dataclass
class Arguments:
    recordings: Path
    """An uncompressed zip of clips named DIGIT_SPEAKER_INDEX. Indices 0 to 4 are the test set."""
    workdir: Path = Path("runs/digits")
    updates: int = 1500


def write_data(recordings, folder):
    (folder / "letters").mkdir(parents=True, exist_ok=True)
    members = zipfile.ZipFile(recordings).infolist()
    for split in ("train", "test"):
        clips = [x for x in members if (int(Path(x.filename).stem.split("_")[-1]) < 5) == (split == "test")]
        ids, digits = [x.filename for x in clips], [int(x.filename[0]) for x in clips]
        header_size = [len(x.FileHeader()) for x in clips]
        columns = {
            "id": ids,
            "audio": [
                f"{recordings.resolve()}:{x.header_offset + skip}:{x.file_size}"
                for x, skip in zip(clips, header_size, strict=True)
            ],
            "tgt_text": [WORDS[digit] for digit in digits],
            "tgt_audio": [" ".join(map(str, UNITS[digit])) for digit in digits],
        }
        (folder / f"{split}.tsv").write_text(table_text(columns))
        letters = {"id": ids, "tgt_text": [" ".join(word) for word in columns["tgt_text"]]}
        (folder / f"letters/{split}.tsv").write_text(table_text(letters))
    (folder / "config.yaml").write_text(SETTINGS)
    (folder / "multitask.yaml").write_text(MULTITASK)
    list(Preparation(multitask_config_yaml="multitask.yaml").run(folder))


def main(arguments):
    folder = arguments.workdir / "data"
    write_data(arguments.recordings, folder)
    common = {
        "data": {"path": str(folder), "valid_subset": None, "num_batch_buckets": 3},
        "model.dropout": 0.1,
        "optimizer.lr_scheduler": "polynomial_decay",
        "train.max_update": arguments.updates,
    }
    for task, own in (("speech_to_text", {}), ("speech_to_unit", {"data.multitask_config_yaml": "multitask.yaml"})):
        start = time.monotonic()
        unitjax.fit(unitjax.load_config(task, common | own), arguments.workdir / task)
        seconds = round(time.monotonic() - start)
        metrics = unitjax.load(arguments.workdir / task).evaluate(split="test")
        print(task, json.dumps({"training_seconds": seconds} | metrics), flush=True)


if __name__ == "__main__":
    main(tyro.cli(Arguments))
