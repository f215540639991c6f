"""python experiments/synthetic_calls.py TRANSCRIPTS OUTPUT HOURS

Makes synthetic stereo calls: two of Piper's voices read PriMock57's consultations, each utterance at its real time.
TRANSCRIPTS is the folder of that name in babylonhealth/primock57 (Papadopoulos Korfiatis, Moramarco, Sarac and Savkov,
2022; CC BY 4.0). It needs piper-tts, huggingface_hub and soundfile, and not unitjax. The same command resumes.
"""

import re
import sys
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper_tts import PiperVoice, SynthesisConfig

VOICES = {"doctor": "ljspeech", "patient": "john"}
RATE = 22_050
LETTERS_A_SECOND = 16  # of these voices at their own pace
INTERVAL = re.compile(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "(.*)"')


def load_voice(name):
    stem = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", stem + suffix) for suffix in ("", ".json")))


def read_aloud(voice, textgrid):
    """One speaker's channel. An utterance is paced to fill its interval, and cut where the next one starts."""
    intervals = [(float(start), float(end), text) for start, end, text in INTERVAL.findall(textgrid.read_text())]
    channel = np.zeros(round(intervals[-1][1] * RATE), np.float32)
    for start, end, marked in intervals:
        if re.search(r"\w", text := re.sub(r"<[^>]*>", "", marked)):
            pace = SynthesisConfig(
                length_scale=np.clip((end - start) * LETTERS_A_SECOND / len(text), 0.7, 1.2), volume=0.5
            )
            speech = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, pace)])
            room = channel[round(start * RATE) :][: len(speech)]
            room[:] = speech[: len(room)]
    return channel


def main(transcripts, output, hours):
    voices, seconds = {role: load_voice(name) for role, name in VOICES.items()}, 0
    output.mkdir(parents=True, exist_ok=True)
    for name in sorted(path.name.removesuffix("_doctor.TextGrid") for path in transcripts.glob("*_doctor.TextGrid")):
        if not (path := output / f"{name}.flac").exists():
            channels = [read_aloud(voice, transcripts / f"{name}_{role}.TextGrid") for role, voice in voices.items()]
            length = min(map(len, channels))
            soundfile.write(scratch := output / f".{path.name}", np.stack([x[:length] for x in channels], 1), RATE)
            scratch.rename(path)
        if (seconds := seconds + soundfile.info(path).duration) >= 3600 * hours:
            break
    print(f"{output} holds {seconds / 3600:.2f} hours.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
