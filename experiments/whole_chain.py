"""python -m experiments.whole_chain --checkpoint=RUN --vocoder=VOICE --calls=DIR --output=DIR

Continues excerpts of the held-out calls as audio, and prints their turn-taking, measured from that audio's loudness,
beside that of the real calls at the same places. `calls` holds the stereo recordings that the run's units are from.
"""

from pathlib import Path

import soundfile
import tyro

import unitjax
from unitjax.analysis.turns import table
from unitjax.audio.splits import read_split


def main(checkpoint: str, vocoder: str, calls: Path, output: Path, prompt_seconds: int = 4, seconds: int = 20):
    model, voice = unitjax.load(checkpoint), unitjax.load_vocoder(vocoder)
    prompt, length = (round(x * model.units.frame_rate) for x in (prompt_seconds, seconds))
    files = {"real": [], "generated": []}
    for name in files:
        (output / name).mkdir(parents=True)
    for _, record in read_split(Path(model.config.data.path), "valid"):
        units = {channel: record[channel].split() for channel in model.speakers}
        real, rate = soundfile.read(next(calls.glob(f"{record['audio']}.*")))
        starts = range(prompt, len(units[model.speakers[0]]) - length, length)
        prompts = [{channel: own[start - prompt : start] for channel, own in units.items()} for start in starts]
        for start, sample in zip(starts, model.sample(prompts, frames=length), strict=True):
            first = round(start / model.units.frame_rate * rate)
            spoken = voice.vocode(sample)[prompt_seconds * voice.rate :], voice.rate
            for name, (samples, own_rate) in zip(files, [(real[first:][: seconds * rate], rate), spoken], strict=True):
                soundfile.write(path := output / name / f"{len(files[name]):03}.wav", samples, own_rate)
                files[name].append(path)
    print(table({name: unitjax.turn_taking(paths) for name, paths in files.items()}))


if __name__ == "__main__":
    tyro.cli(main)
