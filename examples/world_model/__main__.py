"""Train a small world model with vin and with each rival, and compare their rollouts in unseen rooms.

    pip install 'vin-memory[latents,lpips]'
    python -m examples.world_model --out results/world_model

Each sees one real lap, and then generates frames from actions alone, which it writes to its memory. The generator,
its first weights, the walks and the training steps are the same for all.
"""

import argparse
import io
import sys
from collections.abc import Iterator, Sequence

import torch

from examples.world_model.model import PATCH, Generator, roll_out, vin_memories
from examples.world_model.rivals import rival_memories
from examples.world_model.scoring import animation, curves, mark, table_rows
from examples.world_model.training import actions_after, train
from vin.data import Episode
from vin.data.drift import add_drift
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.errors import InputError
from vin.exams.report import Report
from vin.modules.lpips import Lpips

NOISES = (0.0, 4.0)  # of the real lap's odometry
AT_ONCE = 4  # walks
NUMBERS = {  # the default, the least, and the meaning
    "size": (48, 16, f"pixels along a frame's side, a multiple of {4 * PATCH}"),
    "lap": (100, 24, "real frames"),
    "frames": (100, 4, "generated frames"),
    "walks": (40, 1, "to train on; half of them drift"),
    "walk_frames": (40, 1, "frames after the lap of each, which are trained on"),
    "steps": (1200, 1, "of training, for each memory"),
    "width": (32, 4, "channels of the U-Net, a multiple of 4"),
    "worlds": (8, 1, "unseen rooms that are scored"),
    "seed": (0, 0, "of the weights and the rooms"),
}


def walks_of(settings: argparse.Namespace, stream: str, count: int, frames: int) -> Iterator[Episode]:
    """A lap and ``frames`` more, a few walks at a time."""
    walk = PictureWalk(settings.lap + frames, settings.size, settings.size, steps_per_lap=round(0.9 * settings.lap))
    for first in range(0, count, AT_ONCE):
        size = min(AT_ONCE, count - first)
        yield fresh_rooms(size, settings.seed, walk, stream=stream, first=first, device=settings.device)


def compare(settings: argparse.Namespace) -> None:
    report, lap = Report(settings.out, vars(settings)), settings.lap
    lpips = None if settings.no_lpips else Lpips().to(settings.device)
    training = walks_of(settings, "training", settings.walks, settings.walk_frames)
    training = [add_drift(x, torch.tensor(NOISES * AT_ONCE)[: len(x.depth)].numpy(), i) for i, x in enumerate(training)]
    unseen = list(walks_of(settings, settings.split, settings.worlds, settings.frames))
    truth = torch.cat([walks.appearance[:, lap:] for walks in unseen])
    marks, shown = {noise: {} for noise in NOISES}, {noise: {"truth": truth[0]} for noise in NOISES}
    for name, memories in (rival_memories() | {"vin": vin_memories(settings.memory, settings.size)}).items():
        print(name)
        torch.manual_seed(settings.seed)
        for memory in memories:
            memory.to(settings.device)
        generator = Generator(settings.width).to(settings.device)
        train(generator, memories, training, lap, settings.steps)
        torch.save(generator.state_dict(), weights := io.BytesIO())
        report.add_file(f"{name.replace(' ', '_')}.pt", weights.getvalue())
        for noise in NOISES:
            drifting = (add_drift(walks, noise, index) for index, walks in enumerate(unseen))
            pictures = torch.cat(
                [roll_out(memories, x.frames()[:, :lap], actions_after(x, lap), generator.sample) for x in drifting]
            )
            marks[noise][name], shown[noise][name] = mark(pictures, truth, lpips), pictures[0]
    titles = {noise: f"After a real lap with {'drifting' if noise else 'exact'} odometry" for noise in NOISES}
    report.add_file("rollouts.gif", animation({titles[noise]: shown[noise] for noise in NOISES}))
    report.add_figure("curves", curves(marks, settings.frames))
    report.finish([row for noise in NOISES for row in table_rows(marks[noise], noise)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, help="folder for results.json, the figures and the weights")
    parser.add_argument("--memory", default="learned-rgbd", help="vin's weights (learned-rgbd)")
    parser.add_argument("--split", default="exam", choices=("exam", "validation"), help="the rooms that are scored")
    parser.add_argument("--no_lpips", action="store_true", help="score by PSNR alone, with no download")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, (default, _, meaning) in NUMBERS.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    settings = parser.parse_args(argv)
    for name, (_, least, _) in NUMBERS.items():
        value, factor = getattr(settings, name), {"size": 4 * PATCH, "width": 4}.get(name, 1)
        if value < least or value % factor:
            parser.error(
                f"--{name}: got {value}; it needs at least {least}" + f", and a multiple of {factor}" * (factor > 1)
            )
    compare(settings)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
