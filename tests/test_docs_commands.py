"""The commands and YAML of the pages, and the shipped configs, run on stand-in data with the smallest budgets."""

import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from vin.cli import main
from vin.data.recordings import write_episode_file
from vin.data.recordings.episode_file import episode_arrays
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.memory import LearnedMemory, save_memory
from vin.training.config import SHIPPED, read_config

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMAND = re.compile(r"^ *(?:vin (?=train|eval|map|record)|python (?=train\.py|eval\.py))(.*)", re.MULTILINE)
COMMANDS = [
    (page, line.replace(".py ", " ", 1) if line.startswith(("train.py", "eval.py")) else line)
    for page, text in PAGES.items()
    for line in COMMAND.findall(text.replace("\\\n", " "))
]
YAML = re.compile(r"^```yaml\n(.*?)^```", re.MULTILINE | re.DOTALL)
BLOCKS = [(page, block) for page, text in PAGES.items() for block in YAML.findall(text)]

# These need an extra, a download, several devices or a recording with a fault to mend; only their options are checked.
NEEDS_MORE = re.compile(r"^record|^eval sweeps|backbone|devices|intrinsics|--depth_scale|--depth_kind|--up ")
MY_PACKAGE = """
from torch import nn
from examples.own_memory import PointMemory

class MyMemory(PointMemory):
    def __init__(self, width, **settings):
        super().__init__(features=width, **settings)

class MyDecoder(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(10, width, 1), nn.Conv2d(width, 3, 1))
"""


@pytest.fixture(scope="module")
def walk():
    episode = fresh_rooms(1, 0, PictureWalk(40, 24, 18, path="out-and-back", steps_per_lap=20), stream="validation")
    return episode_arrays(episode)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "my_package.py").write_text(MY_PACKAGE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_package", None)


def write_scans(path):
    """Two laps of a hall of 12 x 8 m."""
    lines = []
    for time, angle in enumerate(np.linspace(0, 4 * np.pi, 60)):
        x, y, heading = 2 * np.cos(angle), 2 * np.sin(angle), angle + np.pi / 2
        bearings = heading + np.radians(np.arange(-90, 91))
        cos, sin = np.cos(bearings), np.sin(bearings)
        ranges = np.minimum((6 - x * np.sign(cos)) / (abs(cos) + 1e-9), (4 - y * np.sign(sin)) / (abs(sin) + 1e-9))
        lines.append(" ".join(map(str, ["FLASER", 181, *ranges.round(2), *[x, y, heading] * 2, time, "robot", time])))
    path.write_text("\n".join(lines))


def provide(name, walk):
    """Put a recording at ``name``."""
    path = Path(name)
    if path.suffix in (".clf", ".log"):
        write_scans(path)
    elif not path.exists():
        write_episode_file(path if path.suffix == ".npz" else path / "walk.npz", walk)


def provide_route(name):
    Path(name).mkdir(parents=True, exist_ok=True)
    for number, scene in enumerate(np.random.default_rng(0).integers(0, 256, (24, 8, 16), np.uint8)):
        Image.fromarray(scene).resize((64, 32)).save(f"{name}/{number:03}.png")


def with_latents(walk):
    return walk | {"features": 30 * np.moveaxis(walk["rgb"][:, 1::3, 1::3, [0, 1, 2, 0]] / 255 - 0.5, -1, 1)}


def train(words, walk):
    """One step of one short walk from each source."""
    config = read_config(words)
    config["trainer"] = {"max_steps": 1, "validations": 0, "accelerator": "cpu"}
    config |= {name: least for name, least in {"seeds": 1, "workers": 0}.items() if name in config}
    if config.get("experiment") == "places" and not config.get("images"):
        config["landscapes"] = {"studies": 1, "validation": 1}
    for side in ("reference", "query") if config.get("images") else ():
        config["images"][side] = config["images"].get(side) or side
        provide_route(config["images"][side])
    stages = [stage for stage in config.get("warm_up", {}).values() if stage]
    for stage in stages:
        stage |= {"steps": 1, "data": {}} | ({"batches": 1} if "batches" in stage else {})
    for source in config.get("data", {}).values():
        source |= {} if find_spec("safetensors") else {"perceptual_weight": 0}
        source |= {"batch_size": 1, "questions": 2, "lookahead": None}
        if "world" in source:
            small = {"width": 16, "height": 16} if source["world"] in ("rooms", "maze") else {}
            source["ranges"] = source.get("ranges", {}) | small | {"frames": 12 if small else 40}
        elif source.get("path") or not source.get("optional"):
            source |= {"path": source.get("path") or "walks", "frames": 8, "size": [16, 12]}
            for path in [source["path"]] if isinstance(source["path"], str) else source["path"]:
                provide(path, with_latents(walk) if "latents" in config.get("warm_up", {}) else walk)
    Path("small.yaml").write_text(yaml.safe_dump(config | {"exam": False}, sort_keys=False))
    assert main(["train", "--config", "small.yaml"]) == 0
    steps = torch.load(Path(config.get("out", "runs"), config["name"], "last.ckpt"))["global_step"]
    assert steps == 1 + len(stages)


def budget(words):
    """Later options take the place of earlier ones."""
    exam, is_recorded = words[1], "--data" in words
    has_pictures = {"rooms", "maze"} & set(words) or (exam == "recall" and not is_recorded)
    if exam in ("revisit", "recall"):
        walks = "--worlds 1 --steps_per_lap 20" + " --frames 40 --size 12" * bool(has_pictures)
        few = "--questions 2 --no_controls" + " --no_lpips" * bool(has_pictures or is_recorded)
        return f"{few} {walks * (not is_recorded and '--yard' not in words)}"
    if exam == "second-visit":
        return "--frames 2 --starts 1 --tries 1 --no_controls" + " --worlds 1" * (not is_recorded)
    if exam == "places":
        return "--last 8" if "--reference" in words else "--landscapes 1"
    return {"walk": "--pictures 2" + " --steps_per_lap 20" * (not is_recorded), "gauge": "--trials 2"}.get(exam, "")


@pytest.mark.parametrize(("page", "line"), COMMANDS)
def test_a_command_of_a_page_runs(page, line, walk, capsys):
    words = shlex.split(re.sub(r"\[--.*", "", line), comments=True)
    if words[0] == "train" and not NEEDS_MORE.search(line):
        if "--resume" not in words:
            return train(words[1:], walk)
        train(["--config", "yard", "--name", Path(words[words.index("--resume") + 1]).name], walk)
    elif NEEDS_MORE.search(line):
        config = words[words.index("--config") :][:2] if "--config" in words else []
        with pytest.raises(SystemExit):
            main([*words[: 1 + (words[0] == "eval")], *config, "--help"])
        known = set(re.findall(r"--[\w.]+", capsys.readouterr().out))
        assert {word for word in words if word.startswith("--")} <= known
        return
    else:
        for before, word in pairwise(words):
            if before in ("--reference", "--query") and words[1] == "places":
                provide_route(word)
            elif before in ("--data", "--reference") or word.endswith(".npz"):
                provide(word, walk)
            elif before == "--state":
                assert main(["map", "--data", words[words.index("--data") + 1], "--out", str(Path(word).parent)]) == 0
            elif word.startswith("runs/") and before != "--out":
                is_for_pictures = {"--data", "rooms", "maze"} & set(words)
                Path(word).mkdir(parents=True, exist_ok=True)
                save_memory(LearnedMemory() if is_for_pictures else LearnedMemory(9, "labels"), f"{word}/weights.pt")
        words += budget(words).split()
    assert main(words) == 0


@pytest.mark.parametrize(("page", "block"), BLOCKS, ids=[f"{page}-{i}" for i, (page, _) in enumerate(BLOCKS)])
def test_the_yaml_of_a_page_trains(page, block, walk):
    base = {"memory": {"class_path": "vin.memory.LearnedMemory"}, "data": {"rooms": {"world": "rooms"}}}
    Path("page.yaml").write_text(yaml.safe_dump(base | yaml.safe_load(block), sort_keys=False))
    train(["--config", "page.yaml"], walk)


@pytest.mark.parametrize("name", [path.stem for path in sorted(SHIPPED.rglob("*.yaml"))])
def test_a_shipped_config_trains(name, walk):
    train(["--config", name], walk)


@pytest.mark.parametrize("with_colour", [False, True])
def test_the_config_for_recordings_trains_on_latents(walk, with_colour):
    write_episode_file("latents.npz", with_latents(walk) | ({} if with_colour else {"rgb": None}))
    train(["--config", "recordings", "--data.recordings.path", "latents.npz"], walk)
