"""Real processes, which talk to each other on 127.0.0.1 only."""

import contextlib
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import time

import numpy as np
import pytest

from tests.support import (
    DIALOGUE,
    assert_same_weights,
    finish,
    losses,
    read_jsonl,
    reference_model,
    run,
    start,
    tiny_flags,
)

pytestmark = pytest.mark.slow

ENDLESS = {"train.max_update": 10**6, "train.save_interval_updates": 10**6}
PORTS = itertools.count(20_000 + os.getpid() % 200 * 50)


def free_port():
    """Below those that the system hands out, which another process might get before the coordinator has started."""
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@pytest.fixture
def hosts():
    """Starts a command as two hosts, and ends whatever is left of them afterwards."""
    started = []

    def start_two(command, *flags, **options):
        joining = ["--distributed", f"--coordinator-address=127.0.0.1:{free_port()}", "--num-processes=2"]
        for index in "01":
            own = [flag.replace("HOST", index) for flag in flags]
            started.append(start(command, *own, *joining, f"--process-id={index}", **options))
        return started[-2:]

    yield start_two
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    run("train", *tiny_flags(workdir, {"train.max_update": 12, "train.keep_interval_updates": 3}))
    return workdir


def wait_for_steps(workdir, process):
    deadline, log = time.monotonic() + 200, workdir / "metrics.jsonl"
    while not (log.exists() and log.read_text().count("\n") > 2):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_same_run(workdir, alone):
    np.testing.assert_allclose(losses(workdir), losses(alone), rtol=2e-5)
    ours, theirs = (
        [line for line in read_jsonl(run / "metrics.jsonl") if "loss" not in line] for run in (workdir, alone)
    )
    assert [line["valid_frames"] for line in ours] == [line["valid_frames"] for line in theirs]
    np.testing.assert_allclose(
        [line["valid_loss"] for line in ours], [line["valid_loss"] for line in theirs], rtol=2e-5
    )


def test_eight_devices_fully_sharded_equal_one(alone, tmp_path):
    run("train", *tiny_flags(tmp_path, {"train.max_update": 12, "train.fully_sharded": True}), devices=8)
    assert_same_run(tmp_path, alone)


def test_two_hosts_equal_one_and_a_run_moves_between_layouts(alone, tmp_path, hosts):
    accumulated = {"train.max_update": 4, "data.max_tokens": 96, "train.update_freq": 2}
    for process in hosts("train", *tiny_flags(tmp_path, accumulated)):
        finish(process)
    run("train", *tiny_flags(tmp_path, {"train.max_update": 8}))
    for process in hosts(
        "train", *tiny_flags(tmp_path, {"train.max_update": 12, "train.fully_sharded": True}), devices=2
    ):
        finish(process)
    assert_same_run(tmp_path, alone)


def test_hosts_that_do_not_share_the_workdir_are_refused_at_once(tmp_path, hosts):
    for process in hosts("train", *tiny_flags(f"{tmp_path}/host-HOST")):
        process.communicate(timeout=200)
        assert process.returncode != 0
    assert not list(tmp_path.rglob("metrics.jsonl")) and (tmp_path / "host-1").is_dir()


def test_two_hosts_evaluate_and_generate_as_one_does(tmp_path, hosts):
    model, flags = (
        reference_model("dlm5"),
        [f"--checkpoint={DIALOGUE / 'dlm5.pt'}", f"--data={DIALOGUE / 'bin'}", "--precision=float32"],
    )
    leader, other = (finish(process)[0] for process in hosts("evaluate", *flags, "--max-tokens=320"))
    report, expected = json.loads(leader), model.evaluate(DIALOGUE / "bin")
    assert (
        not other
        and report["frames"] == expected["frames"]
        and report["edge_nll"] == pytest.approx(expected["edge_nll"])
    )

    prompts = [{"unitA": "0 " * frames, "unitB": "4 " * frames} for frames in (1, 9, 4)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, prompts)))
    for process in hosts(
        "generate", *flags, f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}", "--frames=20"
    ):
        finish(process)
    assert read_jsonl(tmp_path / "out") == model.sample(prompts, frames=20)


@pytest.mark.parametrize(
    ("count", "stop"), [(1, signal.SIGTERM), (1, signal.SIGINT), (2, signal.SIGTERM), (2, signal.SIGINT)]
)
def test_a_signal_to_one_process_saves_all_at_one_step(tmp_path, hosts, count, stop):
    flags = tiny_flags(tmp_path, ENDLESS)
    processes = hosts("train", *flags) if count == 2 else [start("train", *flags)]
    try:
        wait_for_steps(tmp_path, processes[0])
    finally:
        processes[-1].send_signal(stop)
    statuses = [128 + signal.SIGTERM] * (count - 1) + [128 + stop]
    outputs = {finish(process, status)[0] for process, status in zip(processes, statuses, strict=True)}
    (saved,) = (int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert outputs == {f"Saved step {saved}. The same command goes on from there.\n"}
    assert [step for step, _ in losses(tmp_path)] == list(range(1, saved + 1))


# A config is the one place where a test can run code inside a trainer. Host 1 meets the trouble, and host 0 does not.
TROUBLED_CONFIG = """
import signal, sys, time
import unitjax
from unitjax.data.batching import pipeline
from unitjax.training.checkpoints import Saver

save, close, position = Saver.save, Saver.__exit__, pipeline._position

def signalled_save(saver, step, *rest):
    if step == 10_004 and TROUBLE == "during":
        signal.raise_signal(signal.SIGTERM)
    save(saver, step, *rest)

def slow_close(saver, *error):  # host 0 runs the coordinator, and must not leave first
    close(saver, *error)
    time.sleep(3 * (TROUBLE == "data"))

def troubled_position(sources, step):
    if step == 10_006 and TROUBLE == "after":  # the second update after the save
        signal.raise_signal(signal.SIGTERM)
    if step == 10_006 and TROUBLE == "data":
        raise unitjax.UserError("row 7 is broken")
    return position(sources, step)

if "--process-id=1" in sys.argv:
    Saver.save, Saver.__exit__, pipeline._position = signalled_save, slow_close, troubled_position

def get_config():
    return unitjax.load_config("dgslm_small", {"data.data_buffer_size": 0})
"""


@pytest.mark.parametrize(
    ("trouble", "status", "saved"), [("during", 143, 10_004), ("after", 143, 10_006), ("data", 1, 10_006)]
)
def test_a_signal_near_a_save_or_bad_data_stops_both_hosts_of_a_resumed_run(
    alone, tmp_path, hosts, trouble, status, saved
):
    shutil.copytree(alone / "checkpoints/12", tmp_path / "run/checkpoints/10000")
    (tmp_path / "config.py").write_text(f"TROUBLE = {trouble!r}\n{TROUBLED_CONFIG}")
    flags = tiny_flags(tmp_path / "run", {"train.max_update": 10_020})[1:]
    errors = [finish(process, status)[1] for process in hosts("train", f"--config={tmp_path / 'config.py'}", *flags)]
    assert max(int(path.name) for path in (tmp_path / "run/checkpoints").iterdir()) == saved
    for error in errors:
        assert ("row 7 is broken" in error) == (trouble == "data"), error


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_host_dies_the_other_exits_with_an_error(tmp_path, hosts, victim):
    processes = hosts("train", *tiny_flags(tmp_path, ENDLESS), "--heartbeat-timeout=10")
    wait_for_steps(tmp_path, processes[0])
    processes[victim].kill()
    processes[1 - victim].communicate(timeout=120)
    assert processes[1 - victim].returncode not in (0, 128 + signal.SIGTERM)


def test_a_failed_save_is_an_error_and_the_run_goes_on_from_the_checkpoint_before(alone, tmp_path):
    workdir = shutil.copytree(alone, tmp_path / "run")
    for step in ("8", "12"):
        shutil.rmtree(workdir / "checkpoints" / step)
    flags = tiny_flags(workdir, {"train.max_update": 12})
    process = start("train", *flags, env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (16_000, 16_000))  # the logs fit, a checkpoint does not
    assert "Cannot save a checkpoint" in finish(process, status=1)[1]
    assert_same_weights(workdir, alone / "checkpoints/4")
    run("train", *flags)
    assert_same_weights(workdir, alone)
