"""One measurement of unitjax's encoder or vocoder, and the inputs that both sides share. Run like unitjax_side.py."""

import json
import sys
from pathlib import Path

import numpy as np
from unitjax_side import timed

import unitjax
from unitjax.audio.chunks import ChunkedNetwork
from unitjax.audio.codec import Codec
from unitjax.backend import runtime

ENCODER, MIMI = "facebook/wav2vec2-base-960h", "kyutai/mimi"


def audio_data(precision):
    """Neither model's time depends on what it is given."""
    random = np.random.default_rng(0)
    np.save("minute.npy", random.normal(0, 0.1, (2, 60 * 16_000)).astype(np.float32))
    np.save("code.npy", random.integers(500, size=(2, 1000)))


def audio_encode(precision):
    encoder, samples = unitjax.load_encoder(ENCODER, 6, precision=precision), np.load("minute.npy").T
    first, *seconds = timed(lambda _: encoder.features(samples, 16_000), 4)
    return {"first": first, "seconds": seconds}


def audio_mimi_encode(precision):
    encoder, samples = unitjax.load_encoder(MIMI, precision=precision), np.load("minute.npy")[:, :480_000].T
    first, *seconds = timed(lambda _: encoder.encode(samples, 24_000), 3)
    return {"first": first, "seconds": seconds}


def audio_mimi_decode(precision):
    codec = Codec(MIMI, runtime.choose_backend(precision))
    decoder, weights = codec.decoder()
    network = ChunkedNetwork(
        lambda params, x, state: decoder.bind(params)(x, state), weights, codec.backend.codec_batch
    )
    latent = np.random.default_rng(0).normal(0, 0.1, (2, 250, codec.shape.width)).astype(np.float32)
    chunks = np.split(latent, range(network.frames, 250, network.frames), 1)
    first, *seconds = timed(lambda _: list(network.run([(None, chunks)])), 3)
    return {"first": first, "seconds": seconds}


def audio_vocode(precision):
    vocoder, (first, second) = unitjax.load_vocoder("vocoder.pt"), np.load("code.npy")
    cold, *seconds = timed(lambda _: vocoder.vocode({"unitA": first, "unitB": second}), 3)
    return {"first": cold, "seconds": seconds}


if __name__ == "__main__":
    kind, precision, settings = sys.argv[1:]
    Path("result.json").write_text(json.dumps(globals()[kind](precision, **json.loads(settings)) or {}))
