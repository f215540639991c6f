import json

import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from unitjax import UserError
from unitjax.training import metrics

FIGURES = {"loss": 2.5, "grad_norm": 1.0, "lr": 0.001, "frames_per_second": 900.0, "seconds": 3.0}
LINES = [json.dumps({"step": step, **FIGURES}).encode() + b"\n" for step in range(1, 7)]
LOG = b"".join(LINES)


def test_on_an_object_store_the_log_is_only_ever_written_whole(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("an object store cannot append or rename")

    kind, real_open = type(epath.Path(tmp_path)), type(epath.Path(tmp_path)).open
    monkeypatch.setattr(metrics, "is_remote", lambda path: True)
    monkeypatch.setattr(metrics, "replacing", refuse)
    monkeypatch.setattr(
        kind, "open", lambda path, mode="r", **rest: (refuse if "a" in mode else real_open)(path, mode, **rest)
    )
    for resumed_at, steps in [(0, [1, 2, 3]), (2, [3, 4])]:
        with metrics.MetricsLog(epath.Path(tmp_path), resumed_at) as log:
            for step in steps:
                log.write(step, FIGURES | {"loss": resumed_at})
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["loss"]) for line in lines] == [(1, 0), (2, 0), (3, 2), (4, 2)]


@given(st.integers(0, len(LOG)), st.integers(4, len(LOG)), st.integers(0, len(LOG)))
def test_a_log_with_a_hole_and_a_cut_end_keeps_exactly_its_whole_lines(tmp_path_factory, start, size, length):
    run = epath.Path(tmp_path_factory.mktemp("run"))
    damaged = LOG[:start] + bytes(size) + LOG[start + size : length]
    (run / "metrics.jsonl").write_bytes(damaged)
    metrics.check_replaceable(run)
    with metrics.MetricsLog(run, 5):
        assert (run / "metrics.jsonl").read_bytes() == b"".join(x for x in LINES[:5] if x.strip() in damaged)


@pytest.mark.parametrize(
    "content",
    [
        b'{"step": 1, "loss": 0.5}\n',
        b'{"step": 1, "loss": 0.5}',
        b'{"step": 1, "loss": tensor(0.5)}\n',
        b'{"epoch": 3}\r\n',
        b"[1, 2]\n",
        b"step,loss\n1,0.5\n",
        b"\xff\xd8 no text",
        '{"step": 1}\n'.encode("utf-16-le"),
        LOG + b'{"step": 7, "bleu": 30}\n',
    ],
)
def test_what_another_program_logged_stops_a_new_run_and_survives_a_resumed_one(tmp_path, content):
    (tmp_path / "metrics.jsonl").write_bytes(content)
    with pytest.raises(UserError, match="did not write"):
        metrics.check_replaceable(epath.Path(tmp_path))
    with metrics.MetricsLog(epath.Path(tmp_path), 6):
        assert content.strip(b"\0\n") in (tmp_path / "metrics.jsonl").read_bytes()
