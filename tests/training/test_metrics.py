import json

from etils import epath

from unitjax.training import metrics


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
                log.write(step, {"loss": resumed_at})
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["loss"]) for line in lines] == [(1, 0), (2, 0), (3, 2), (4, 2)]
