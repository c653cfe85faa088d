"""results.sh is run with a stand-in for `vin`, and tables.py on made-up results of the commands that it gave."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from vin.cli import main

ROOT = Path(__file__).parents[1]
MARKS = """psnr psnr_matched psnr_revisit lpips size post_iou beams_hit spearman_uncertainty spearman_coverage
    path_error closed_error odometry_error lost_frames held_flagged found starts false_joins tries median_error cost"""


class Parsed(Exception):
    pass


@pytest.fixture
def commands(tmp_path):
    stand_in = tmp_path / "vin"
    stand_in.write_text('#!/bin/sh\necho "$@"\n')
    stand_in.chmod(0o755)
    (tmp_path / "python").symlink_to(shutil.which("true"))
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VIN_DATA": "data", "MEMORY_MAZE": "mazes"}
    lines = subprocess.check_output(["bash", ROOT / "benchmarks/results.sh", tmp_path / "out"], env=settings, text=True)
    return [shlex.split(line) for line in lines.splitlines()]


@pytest.fixture
def fill(tmp_path, monkeypatch):
    """Runs tables.py on a copy of the pages, and gives the lines of their tables."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = importlib.import_module("tables")
    (tmp_path / "docs").mkdir()
    for page in tables.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)

    def run():
        tables.main([str(tmp_path / "out"), "--root", str(tmp_path)])
        return "".join((tmp_path / page).read_text("utf-8") for page in tables.PAGES)

    return run


def given(words, option):
    rest = " ".join(words).partition(f" {option} ")[2]
    return rest.partition(" --")[0].split()


def examine(words, value):
    """Leave what the command would, with every mark at ``value``."""
    marks = dict.fromkeys(MARKS.split(), value) | {"interval": [value, value], "scores": [value]}
    controls = [None] if "--no_controls" in words else [None, "emptied", "untrained"]
    rows = [
        marks | {"memory": f"{memory} ({control})" if control else memory, "control": control, "noise": float(noise)}
        for memory in given(words, "--memory")
        for control in controls
        for noise in given(words, "--noise") or [0]
    ]
    out = Path(*given(words, "--out"))
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps({"rows": rows}))


def test_every_exam_is_a_valid_command_with_a_folder_of_its_own(commands, monkeypatch):
    assert len({given(words, "--out")[0] for words in commands}) == len(commands) > 0

    def stop(*_):
        raise Parsed

    monkeypatch.setattr("vin.exams.report.Report.__init__", stop)
    for words in commands:
        with pytest.raises(Parsed):
            main(words)


def test_the_exams_fill_every_table_but_those_of_the_benchmarks(commands, fill, capsys):
    for words in commands:
        examine(words, 0.5)
    assert "| Generated mazes | 0.5 [0.5, 0.5] | 0.5 [0.5, 0.5] | **27.0** |" in fill()
    left = re.findall(r"^(\w+): .*\n((?:    .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    assert [name for name, _ in left] == ["tracking", "stand_ins", "read_stand_ins", "open3d", "streams"]
    assert left[0][1].strip() == "No odometry, first visit"  # Open3D's


def test_what_was_not_run_is_left_as_it_is(commands, fill, capsys):
    before = "".join((ROOT / page).read_text("utf-8") for page in ("README.md", "docs/results.md"))
    assert fill() == before
    assert "mazes: not all was run" in capsys.readouterr().out

    (words,) = [words for words in commands if given(words, "--out")[0].endswith("/memory-maze/learned")]
    examine(words, 99)
    ((old, new),) = [pair for pair in zip(before.splitlines(), fill().splitlines(), strict=True) if pair[0] != pair[1]]
    assert new.split(" | ") == ["| Memory Maze", "99.0 [99.0, 99.0]", old.split(" | ")[2], "27.4 |"]
