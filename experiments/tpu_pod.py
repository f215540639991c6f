"""python -m experiments.tpu_pod"""

import dataclasses
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import tyro

STOPPED_BY_SIGTERM = "143"
_STATUS = """if ! test -e ready; then echo bare
elif ! flock -n train.lock true; then echo running
else cat status 2>/dev/null || echo idle; fi"""


@dataclasses.dataclass
class Pod:
    """Trains on a Cloud TPU slice with the checkout's last commit. `watch` does every step, again after preemption."""

    action: tyro.conf.Positional[Literal["watch", "create", "setup", "start", "logs", "stop", "delete"]]
    name: str
    """Of both the queued resource and its node."""
    zone: str
    data: str = ""
    """gs://... of a preprocessed folder, which each worker copies to its own disk."""
    workdir: str = ""
    """gs://... for the run."""
    train_flags: str = "--config=dgslm_base --config.data.max_tokens=196608 --config.train.update_freq=3"
    """Flags for unitjax.train, as one string."""
    accelerator_type: str = "v5litepod-32"
    runtime_version: str = "v2-alpha-tpuv5-lite"
    spot: bool = True
    dry_run: bool = False
    """Print the commands instead of running them."""

    def call(self, *words, capture=False):
        if self.dry_run:
            print(shlex.join(words))
            return ""
        return (
            subprocess.run(words, check=True, text=True, stdout=subprocess.PIPE if capture else None).stdout or ""
        ).strip()

    def gcloud(self, *words, capture=False):
        return self.call("gcloud", "compute", "tpus", *words, f"--zone={self.zone}", "--quiet", capture=capture)

    def ssh(self, command, worker="all", capture=False):
        return self.gcloud("tpu-vm", "ssh", self.name, f"--worker={worker}", f"--command={command}", capture=capture)

    def create(self):
        hardware = [f"--accelerator-type={self.accelerator_type}", f"--runtime-version={self.runtime_version}"]
        self.gcloud(
            "queued-resources", "create", self.name, f"--node-id={self.name}", *hardware, *["--spot"] * self.spot
        )

    def setup(self):
        with tempfile.TemporaryDirectory() as folder:
            self.call("git", "-C", str(Path(__file__).parents[1]), "archive", f"--output={folder}/unitjax.tar", "HEAD")
            self.gcloud("tpu-vm", "scp", f"{folder}/unitjax.tar", f"{self.name}:", "--worker=all")
        steps = [
            "mkdir -p code data && tar -xf unitjax.tar -C code",
            "python3 -m pip install --user uv && python3 -m uv venv --clear --python 3.14 venv",
            "python3 -m uv pip install --compile-bytecode --python venv './code[tpu]'",
            f"gcloud storage rsync --recursive {shlex.quote(self.data)} data",
        ]
        self.ssh(" && ".join(steps))
        self.ssh("touch ready")  # only once every worker has succeeded

    def start(self):
        flags = shlex.join([*shlex.split(self.train_flags), "--config.data.path=../data", f"--workdir={self.workdir}"])
        job = f"rm -f status; (cd code && ../venv/bin/python -m unitjax.train --distributed {flags}); echo $? > status"
        self.ssh(f"setsid -f flock -n train.lock bash -c {shlex.quote(job)} >> train.log 2>&1 < /dev/null")

    def logs(self):
        self.ssh("tail -n 20 -F train.log")

    def stop(self):
        self.ssh("pkill -TERM -f '^../venv/bin/python -m unitjax.train' || true")

    def delete(self):
        self.gcloud("queued-resources", "delete", self.name, "--force")

    def watch(self):
        if self.dry_run:
            self.create(), self.setup(), self.start()
            return
        failures, reached = 0, 0
        while failures < 4:
            try:
                status = self.mend()
            except subprocess.CalledProcessError as error:  # a preemption can cut any command short
                status = f"gcloud exited with {error.returncode}"
            print(time.ctime(), status, flush=True)
            if status == "0":
                print(f"Training has finished. {self.name} is billed until you delete it.")
                return
            if status not in ("running", "waiting", "bare", "idle", STOPPED_BY_SIGTERM):
                # Only a new checkpoint forgives earlier failures. A trainer can run for an hour into the same NaN.
                step = self.saved_step()
                failures, reached = 1 if step > reached else failures + 1, max(step, reached)
            time.sleep(60)
        sys.exit(f"Giving up after repeated failures: see the logs. {self.name} is billed until you delete it.")

    def saved_step(self):
        """The run's latest whole checkpoint, or 0 if none can be seen."""
        marks = f"{self.workdir.rstrip('/')}/checkpoints/*/commit_success.txt"
        try:
            listing = self.call("gcloud", "storage", "ls", marks, capture=True)
        except subprocess.CalledProcessError:  # as when nothing matches
            return 0
        return max(map(int, re.findall(r"/(\d+)/commit_success\.txt$", listing, re.MULTILINE)), default=0)

    def mend(self):
        """Takes the next step towards a running trainer. Returns what it found: a word or the trainer's exit status."""
        rows = self.gcloud("queued-resources", "list", "--format=value(name.basename(),state.state)", capture=True)
        state = dict(row.split() for row in rows.splitlines()).get(self.name)
        if state in ("SUSPENDED", "FAILED"):
            self.delete()
        if state in ("SUSPENDED", "FAILED", None):
            self.create()
        if state != "ACTIVE":
            return "FAILED" if state == "FAILED" else "waiting"
        status = self.ssh(_STATUS, worker="0", capture=True).rpartition("\n")[2]
        if status == "bare":
            self.setup()
        if status not in ("running", "0"):
            self.start()
        return status


if __name__ == "__main__":
    pod = tyro.cli(Pod)
    if pod.action in ("watch", "setup", "start") and not (
        pod.data.startswith("gs://") and pod.workdir.startswith("gs://")
    ):
        sys.exit("Give --data and --workdir as gs:// paths: a worker's own disk is lost at preemption.")
    getattr(pod, pod.action)()
