"""SLURM, signals and failing disks. The scheduler is only its variables, and a script that stands in for scontrol."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from vin.cli import main
from vin.errors import InputError
from vin.memory import load_memory
from vin.training import cluster
from vin.training.config import TrainerSettings
from vin.training.gauge import GaugeExperiment
from vin.training.revisit.module import RevisitExperiment

TRAIN = ["train", "--config", "tiny.yaml"]
GAUGE = "train --config gauge --seeds 1 --views 4 --batch 2 --hidden 4 --rate_factors [1.0] --starts [two-view]"

ON_A_SMALL_DISK = """
import resource, sys
from vin.cli import main

for limit in (1500, 6000):  # the events outgrow the first, and a checkpoint the second
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    assert main(sys.argv[1:]) == 1
"""


@pytest.fixture
def slurm(project, monkeypatch):
    """Job 77, of one task."""
    variables = {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_ID": "77", "JOB_NAME": "train"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    (project / "bin").mkdir()
    (project / "bin/scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    (project / "bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(project / "bin"), prepend=os.pathsep)


def signal_at(monkeypatch, kind, signals):
    """Raise each of ``signals``, by step, in the middle of that step."""
    losses = kind.losses

    def interrupted(self, batch):
        if number := signals.pop(self.global_step, None):
            signal.raise_signal(number)
        return losses(self, batch)

    monkeypatch.setattr(kind, "losses", interrupted)


def assert_same_weights(first, second):
    torch.testing.assert_close(load_memory(first).state_dict(), load_memory(second).state_dict(), rtol=0, atol=0)


def test_a_fresh_run_ignores_another_jobs_checkpoint(slurm):
    assert main(TRAIN) == 0 and main([*TRAIN, "--seed", "1"]) == 0
    shutil.copy("runs/tiny-2/last.ckpt", "hpc_ckpt_1.ckpt")
    assert main(TRAIN) == 0
    assert_same_weights("runs/tiny", "runs/tiny-3")


def test_a_requeued_job_resumes_itself_and_no_other(slurm, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "76")
    assert main(TRAIN) == 0
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    assert main([*TRAIN, "--seed", "1"]) == 0  # an earlier line of the same batch script
    signal_at(monkeypatch, RevisitExperiment, {1: signal.SIGUSR1, 3: signal.SIGTERM})
    with pytest.raises(SystemExit):
        main(TRAIN)
    assert Path("requeued").read_text() == "requeue 77\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert main(TRAIN) == 0
    assert "runs/tiny-3: training on cpu, from step 4" in capsys.readouterr().err and len(os.listdir("runs")) == 3
    assert_same_weights("runs/tiny", "runs/tiny-3")


def test_sigusr1_in_a_gauge_run_leaves_a_checkpoint_of_a_whole_step(slurm, monkeypatch):
    signal_at(monkeypatch, GaugeExperiment, {1: signal.SIGUSR1})
    monkeypatch.setattr(cluster, "requeue", lambda: shutil.copy("runs/gauge/last.ckpt", "runs/gauge/signal.ckpt"))
    assert main([*GAUGE.split(), "--trainer.max_steps", "3", "--trainer.validations", "0", "--exam", "false"]) == 0
    unbroken = torch.load("runs/gauge/last.ckpt")
    assert torch.load("runs/gauge/signal.ckpt")["global_step"] == 2
    assert main(["train", "--resume", "runs/gauge/signal.ckpt"]) == 0
    torch.testing.assert_close(torch.load("runs/gauge/last.ckpt")["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("variables", "devices", "nodes", "needed"),
    [
        ({}, 2, 1, LightningEnvironment),
        ({"SLURM_NTASKS": "2", "ENVIRONMENT": "BATCH"}, 2, 1, LightningEnvironment),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"}, 2, 1, LightningEnvironment),
        ({"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2"}, 2, 2, SLURMEnvironment),
        ({"SLURM_NTASKS": "2"}, 4, 2, "is 8, and SLURM started 2"),
        ({"SLURM_NTASKS": "2"}, 1, 1, "is 1, and SLURM started 2"),
        ({}, 1, 2, "is 2, and SLURM started 1"),
    ],
)
def test_there_are_as_many_processes_as_were_asked_for(slurm, monkeypatch, variables, devices, nodes, needed):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    wanted = TrainerSettings(devices=devices, num_nodes=nodes)
    if isinstance(needed, str):
        with pytest.raises(InputError, match=needed):
            cluster.environment(wanted)
    else:
        assert [type(plugin) for plugin in cluster.environment(wanted)] == [needed]


def test_a_full_disk_gives_one_message_and_leaves_no_half_file(project):
    words = [*TRAIN, "--trainer.max_steps", "12", "--trainer.enable_progress_bar", "false"]
    done = subprocess.run([sys.executable, "-B", "-c", ON_A_SMALL_DISK, *words], capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if "training on cpu" not in line]
    assert done.returncode == 0 and len(errors) == 2 and all("cannot be written (File too" in x for x in errors), errors
    assert not [*Path("runs").rglob("*.partial"), *Path("runs").rglob("*.ckpt")]


def test_a_read_only_run_is_refused_before_it_trains(project, monkeypatch, capsys):
    assert main(TRAIN) == 0
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "tiny")  # root may write anywhere
    capsys.readouterr()
    assert main(["train", "--resume", "runs/tiny", "--trainer.max_steps", "8"]) == 1
    assert capsys.readouterr().err == "vin: error: --resume: runs/tiny cannot be written to; choose another\n"
