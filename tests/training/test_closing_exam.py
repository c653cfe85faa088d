import json
from pathlib import Path

import pytest

from vin.cli import main
from vin.training.revisit.closing_exam import closing_exam
from vin.training.revisit.recordings import ClipSampler
from vin.training.revisit.settings import Recordings, Worlds
from vin.training.revisit.worlds import WorldSampler


@pytest.mark.parametrize("source", ["recording", "rooms"])
def test_the_closing_exam_and_the_command_give_one_score(project, write_recording, monkeypatch, source):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    if source == "recording":
        path = write_recording("walk.npz", size=(40, 30))
        sampler = ClipSampler("clips", Recordings(path=path, size=(12, 9), validation_frames=20))
        words = f"--data {path} --max_width 12"
    else:
        walk = {"frames": 40, "width": 12, "height": 12, "steps_per_lap": 24, "noise": 3.0, "monocular": True}
        sampler = WorldSampler("rooms", Worlds(world="rooms", validation=walk, exam_worlds=1))
        words = "--world rooms --worlds 1 --split validation --frames 40 --size 12 --steps_per_lap 24 --noise 3"
        words += " --monocular"
    closing_exam(sampler, ["map"], Path("closing"), "cpu")
    assert main(["eval", "revisit", "--memory", "map", "--out", "again", *words.split()]) == 0
    closing, again = (json.loads(Path(out, "results.json").read_text())["rows"] for out in ("closing", "again"))
    assert [row["scores"] for row in closing] == [row["scores"] for row in again] and len(again) == 2
