import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from vin.cli import eval_recall, eval_revisit

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "results.sh"


class Parsed(Exception):
    pass


def test_every_exam_that_the_script_runs_is_a_valid_command(tmp_path, monkeypatch):
    stand_in = tmp_path / "vin"
    stand_in.write_text('#!/bin/sh\necho "$@"\n')
    stand_in.chmod(0o755)
    (tmp_path / "python").symlink_to(shutil.which("true"))
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VIN_DATA": "data", "MEMORY_MAZE": "mazes"}
    parts = ["yard", "ablations", "pictures", "recordings", "video"]
    lines = subprocess.check_output(["bash", SCRIPT, tmp_path, *parts], env=settings, text=True).splitlines()
    assert len(lines) == len({line.split()[3] for line in lines}) > 15

    def stop(*_):
        raise Parsed

    monkeypatch.setattr("vin.exams.report.Report.__init__", stop)
    for line in lines:
        with pytest.raises(Parsed):
            {"revisit": eval_revisit, "recall": eval_recall}[line.split()[1]].main(shlex.split(line)[2:])
