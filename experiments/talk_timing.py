"""python -m experiments.talk_timing --checkpoint=RUN --vocoder=VOICE --recording=FILE

Feeds a session the first channel of a recording, over and over, a frame at a time and as fast as it goes.
Prints the work for a frame and the process's memory for each tenth of the conversation.
"""

import itertools
import resource
import time
from pathlib import Path

import numpy as np
import tyro

import unitjax
from unitjax.data.recordings import Recording


def main(checkpoint: str, vocoder: str, recording: Path, minutes: float = 30, encoder: str = "kyutai/mimi"):
    talker = unitjax.Talker(unitjax.load(checkpoint), vocoder, encoder=encoder)
    hop, samples = talker.encoder.hop, np.concatenate([x[0] for x in Recording("", (recording,)).blocks(talker.rate)])
    frames = itertools.cycle(samples[: len(samples) // hop * hop].reshape(-1, hop))
    started = time.perf_counter()
    session, behind = talker.session(), 0
    print(f"A session starts in {1000 * (time.perf_counter() - started):.0f} ms.\n")
    print("| Minutes | Median, ms | 99th percentile, ms | Peak GB | The answer is behind by, ms |\n" + "|---" * 5 + "|")
    for tenth in range(1, 11):
        work = []
        for frame in itertools.islice(frames, round(6 * minutes * talker.rate / hop)):
            started = time.perf_counter()
            behind += hop - len(session.push(frame).samples)
            work.append(1000 * (time.perf_counter() - started))
        (median, worst), peak = np.percentile(work, [50, 99]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        late = 1000 * behind / talker.rate
        print(f"| {minutes * tenth / 10:g} | {median:.0f} | {worst:.0f} | {peak:.2f} | {late:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
