"""The launch scripts against stand-ins for gcloud and Slurm."""

import os
import subprocess
from pathlib import Path

import pytest

from experiments import tpu_pod

SLURM = Path(__file__).parents[1] / "experiments/slurm.sh"


def pod(action, **options):
    return tpu_pod.Pod(action, "dgslm", "zone-a", "gs://bucket/my data", "gs://bucket/run", **options)


def test_a_dry_run_prints_every_step_and_runs_nothing(capsys, monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    pod("watch", dry_run=True).watch()
    lines = capsys.readouterr().out.splitlines()
    assert "queued-resources create dgslm" in lines[0] and "--worker=all" in lines[-1] and "--distributed" in lines[-1]


def test_the_watcher_rebuilds_a_preempted_slice_and_stops_when_training_is_done(monkeypatch):
    replies = ["", "dgslm ACTIVE", "bare", "dgslm ACTIVE", "running", "dgslm SUSPENDED", "dgslm PROVISIONING"]
    replies += ["dgslm ACTIVE", "bare", "dgslm ACTIVE", "143", "dgslm ACTIVE", "0"]
    watcher, done = pod("watch"), []
    monkeypatch.setattr(tpu_pod.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(watcher, "call", lambda *words, capture: replies.pop(0))
    for action in ("create", "setup", "start", "delete"):
        monkeypatch.setattr(watcher, action, lambda action=action: done.append(action))
    watcher.watch()
    assert done == ["create", "setup", "start", "delete", "create", "setup", "start", "start"] and not replies


def watch_failures(monkeypatch, saved_steps):
    """Watches a trainer that runs for a while and fails, once for each of the steps, and then finishes."""
    watcher, statuses, steps = pod("watch"), iter(["running", "1"] * len(saved_steps) + ["0"]), iter(saved_steps)

    def listing(*words, capture):
        assert words == ("gcloud", "storage", "ls", "gs://bucket/run/checkpoints/*/commit_success.txt")
        if not (step := next(steps)):
            raise subprocess.CalledProcessError(1, words)
        return "\n".join(f"gs://bucket/run/checkpoints/{name}/commit_success.txt" for name in (step, 9, "backup_9999"))

    monkeypatch.setattr(tpu_pod.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(watcher, "mend", lambda: next(statuses))
    monkeypatch.setattr(watcher, "call", listing)
    watcher.watch()


@pytest.mark.parametrize("saved_steps", [[0, 0, 0, 0], [10, 20, 20, 20, 20], [10, 0, 10, 0]])
def test_the_watcher_gives_up_on_a_trainer_that_runs_and_fails_without_getting_further(monkeypatch, saved_steps):
    with pytest.raises(SystemExit, match="Giving up"):
        watch_failures(monkeypatch, saved_steps)


def test_a_new_checkpoint_forgives_earlier_failures(monkeypatch):
    watch_failures(monkeypatch, [0, 0, 0, 10, 10, 10, 100, 100, 100])


@pytest.mark.parametrize(("status", "requeued"), [(0, ""), (1, ""), (143, "requeue 7\n")])
def test_a_slurm_job_requeues_itself_only_after_sigterm(tmp_path, status, requeued):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    result = subprocess.run(["bash", SLURM], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, requeued)
