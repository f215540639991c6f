"""One measurement of transformers' encoder or fairseq's vocoder. It is run like fairseq_side.py."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from fairseq_side import now

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW = 1023 * 320 + 400  # samples
STEP = 928 * 320
VOCODER = {
    "upsample_rates": [5, 4, 4, 2, 2],
    "upsample_kernel_sizes": [11, 8, 8, 4, 4],
    "upsample_initial_channel": 512,
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "num_embeddings": 500,
    "embedding_dim": 128,
    "model_in_dim": 256,
    "multispkr": True,
}


@torch.inference_mode()
def warm_seconds(function, repeats):
    marks = []
    for _ in range(1 + repeats):
        function()
        marks.append(now())
    return {"seconds": [end - start for start, end in itertools.pairwise(marks)]}


def audio_initialize(precision):
    from fairseq.models.text_to_speech.codehifigan import CodeGenerator

    torch.save({"generator": CodeGenerator(VOCODER).state_dict()}, "vocoder.pt")
    Path("config.json").write_text(json.dumps(VOCODER))


def audio_encode(precision):
    """The same windows as ours, through only the layers needed. On a CPU one row at a time is its fastest."""
    from transformers import Wav2Vec2Model

    dtype = getattr(torch, precision)
    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=6).to(DEVICE, dtype).eval()
    samples = torch.tensor(np.load("minute.npy")).to(DEVICE, dtype)
    windows = [samples[:, start : start + WINDOW] for start in range(0, samples.shape[1] - WINDOW + STEP, STEP)]
    batches = [rows for window in windows for rows in window.split(1 if DEVICE == "cpu" else 2)]
    return warm_seconds(lambda: [model(rows).last_hidden_state.cpu() for rows in batches], 3)


def mimi(precision):
    from transformers import MimiModel

    return MimiModel.from_pretrained("kyutai/mimi").to(DEVICE, getattr(torch, precision)).eval()


def audio_mimi_encode(precision):
    """Only the first codebook, and on a CPU a row at a time."""
    model, samples = mimi(precision), torch.tensor(np.load("minute.npy")[:, None, :480_000])
    batches = samples.to(DEVICE, model.dtype).split(1 if DEVICE == "cpu" else 2)
    return warm_seconds(lambda: [model.encode(rows, num_quantizers=1).audio_codes.cpu() for rows in batches], 2)


def audio_mimi_decode(precision):
    model, codes = mimi(precision), torch.tensor(np.load("code.npy")[:, None, :250])
    batches = codes.to(DEVICE).split(1 if DEVICE == "cpu" else 2)
    return warm_seconds(lambda: [model.decode(rows).audio_values.cpu() for rows in batches], 2)


def audio_vocode(precision):
    from fairseq.models.text_to_speech.vocoder import CodeHiFiGANVocoder

    vocoder, code = CodeHiFiGANVocoder("vocoder.pt", VOCODER).to(DEVICE), torch.tensor(np.load("code.npy")).to(DEVICE)
    return warm_seconds(lambda: [vocoder({"code": row[None], "spkr": row[None, :1] * 0}).cpu() for row in code], 2)


if __name__ == "__main__":
    kind, precision, settings = sys.argv[1:]
    Path("result.json").write_text(json.dumps(globals()[kind](precision, **json.loads(settings)) or {}))
