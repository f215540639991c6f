import numpy as np

import unitjax
from tests.support import AUDIO
from unitjax.audio.batches import full_batches


def test_every_device_gets_a_full_share_of_windows_of_one_width():
    batches = full_batches([5120] * 50 + [128] * 3, device_frames=16384, devices=8)
    shapes = [(len(batch.indices), batch.rows, batch.width) for batch in batches]
    assert shapes == [(3, 8, 128), (24, 24, 5120), (24, 24, 5120), (2, 8, 5120)]


def test_recordings_that_share_a_batch_get_their_own_features():
    encoder = unitjax.load_encoder(AUDIO / "hubert.pt", 2, precision="float32")
    sounds = [np.random.default_rng(size).normal(0, 0.1, (2, size)).astype(np.float32) for size in (4000, 9000, 6000)]
    alone = [encoder.features(sound.T, 16_000) for sound in sounds]
    encoder._device_frames = 1024  # as on an accelerator: these six rows make one batch
    pieces = list(encoder.pieces([(index, [sound]) for index, sound in enumerate(sounds)], quantize=False))
    assert [index for index, _, _ in pieces] == [0, 1, 2]
    for (_, features, _), expected in zip(pieces, alone, strict=True):
        np.testing.assert_allclose(features, expected, atol=1e-4)
