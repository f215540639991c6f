"""`encode --distributed`, as real processes that talk to each other on 127.0.0.1 only."""

import numpy as np
import pytest
import soundfile

import unitjax
from tests.support import AUDIO, finish, write_calls
from tests.training.test_processes import hosts  # noqa: F401

pytestmark = pytest.mark.slow


def test_two_hosts_write_what_one_does_and_stop_together(tmp_path, hosts):  # noqa: F811
    calls = write_calls(tmp_path / "calls", count=5)
    soundfile.write(calls / "call2b.wav", np.full((4000, 2), np.nan), 16_000, "FLOAT")
    flags = [f"--input={calls}", f"--output={tmp_path / 'two'}", "--clusters=8", "--kmeans-frames=500"]
    processes = hosts("encode", *flags, f"--encoder={AUDIO / 'hubert.pt'}", "--window=128", "--precision=float32")
    encoder = unitjax.load_encoder(AUDIO / "hubert.pt", window=128, precision="float32")
    unitjax.encode_corpus(encoder, calls, tmp_path / "one", clusters=8, kmeans_frames=500)
    (report, first), (nothing, second) = map(finish, processes)
    assert "Encoding 3 of 3" in first and "Encoding 3 of 3" in second
    assert "Left out 1" in report and "call2b.wav" in report and not nothing
    one, two = ({path.name: path.read_bytes() for path in tmp_path.glob(f"{x}/[!.]*")} for x in ("one", "two"))
    assert one == two and "train.unitB" in one

    (tmp_path / "hubert0.pt").symlink_to(AUDIO / "hubert.pt")
    for process in hosts("encode", *flags, f"--encoder={tmp_path}/hubertHOST.pt"):
        assert "hubert1.pt" in finish(process, status=1)[1]
