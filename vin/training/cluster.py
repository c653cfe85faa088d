"""SLURM: who starts the processes, which job this is, and putting it back in the queue."""

from __future__ import annotations

import logging
import os
import subprocess

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from vin.errors import InputError
from vin.training.config import TrainerSettings

_log = logging.getLogger(__name__)


def environment(wanted: TrainerSettings) -> list[ClusterEnvironment]:
    """The plugin that a Trainer needs under SLURM, where Lightning would run one process for each task, unasked."""
    if "SLURM_NTASKS" not in os.environ or TorchElasticEnvironment.detect():
        return []
    tasks, ranks = _tasks_started(), wanted.devices * wanted.num_nodes
    if tasks == 1 and (wanted.num_nodes == 1 or "NODE_RANK" in os.environ):
        return [LightningEnvironment()]
    if tasks != ranks:
        raise InputError(
            f"trainer: devices times num_nodes is {ranks}, and SLURM started {tasks}; "
            "give srun one task for each device, or start one task on one node"
        )
    try:
        slurm = SLURMEnvironment(auto_requeue=False)  # its handler would save in the middle of a step
        slurm.validate_settings(wanted.devices, wanted.num_nodes)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"trainer: {error}") from error
    return [slurm]


def job() -> str | None:
    """The name that a job keeps when it is requeued."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return job() is not None and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue() -> None:
    """Put this job, if it is one, back in the queue. SLURM then ends it."""
    if (name := job()) is not None:
        try:
            subprocess.run(["scontrol", "requeue", name], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            _log.warning("Job %s could not be requeued (%s); training goes on", name, error)


def _tasks_started() -> int:
    """A batch script, or a shell in an allocation, is one process, however many tasks were reserved."""
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if is_script or "SLURM_PROCID" not in os.environ or not SLURMEnvironment.detect():
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ["SLURM_NTASKS"]))
