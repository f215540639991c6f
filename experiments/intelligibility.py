"""python experiments/intelligibility.py TEXTS SPOKEN [SPOKEN ...]

Prints Whisper tiny's word error rate on each folder that `vocode` wrote. TEXTS has NAME.txt for each recording.
It needs transformers, torch and torchaudio, and not unitjax.
"""

import json
import sys
from pathlib import Path

import soundfile
import torch
import torchaudio
from transformers import WhisperForConditionalGeneration, WhisperProcessor

WHISPER, RATE = "openai/whisper-tiny", 16_000


def read(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return torchaudio.functional.resample(torch.tensor(samples[:, 0]), rate, RATE).numpy()


def main(texts, *folders):
    processor = WhisperProcessor.from_pretrained(WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    for folder in folders:
        errors = words = 0
        for line in map(json.loads, (folder / "units.jsonl").read_text().splitlines()):
            features = processor(read(folder / line["wav"]), sampling_rate=RATE, return_tensors="pt").input_features
            heard = processor.decode(
                model.generate(features, language="en", max_new_tokens=40)[0], skip_special_tokens=True
            )
            said = (texts / f"{line['audio']}.txt").read_text()
            heard, said = (processor.tokenizer.normalize(text).split() for text in (heard, said))
            errors, words = errors + torchaudio.functional.edit_distance(said, heard), words + len(said)
        print(f"{folder}: {errors / words:.1%} of {words} words", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
