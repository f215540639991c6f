"""python -m experiments.harper_valley --corpus=gridspace-stanford-harper-valley/data --output=calls

Joins the two sides of each Harper Valley call into a stereo file for `encode`, with the agent on the first channel.
The corpus is by Wu, Nafziger, Scodary and Maas (2020), under CC BY 4.0.
"""

import json
from pathlib import Path
from statistics import median

import numpy as np
import soundfile
import tyro

SIDES = ("agent", "caller")


def stereo(corpus, name):
    """The sides start at different times. A segment's offset_ms is its time in the call, and start_ms in its file."""
    segments = json.loads((corpus / "transcript" / f"{name}.json").read_bytes())
    delays = [
        median([x["offset_ms"] - x["start_ms"] for x in segments if x["speaker_role"] == side] or [0]) for side in SIDES
    ]
    channels = []
    for side, delay in zip(SIDES, delays, strict=True):
        samples, rate = soundfile.read(corpus / "audio" / side / f"{name}.wav", dtype="int16")
        channels.append(np.pad(samples, (round((delay - min(delays)) * rate / 1000), 0)))
    length = max(map(len, channels))
    return np.stack([np.pad(samples, (0, length - len(samples))) for samples in channels], 1), rate


def main(corpus: Path, output: Path):
    """Writes a FLAC file for each call, and keeps those that are there.

    Args:
        corpus: The folder that holds audio/agent, audio/caller and transcript.
        output: The folder to write to.
    """
    if not (names := sorted(path.stem for path in (corpus / "transcript").glob("*.json"))):
        raise SystemExit(f"{corpus} has no transcript/*.json.")
    output.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (path := output / f"{name}.flac").exists():
            soundfile.write(scratch := output / f".{path.name}", *stereo(corpus, name))
            scratch.rename(path)
    print(f"{output} holds {len(names)} calls.")


if __name__ == "__main__":
    tyro.cli(main)
