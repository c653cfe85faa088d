"""Time the readers beside the plain loops that they replace, and stream a long recording."""

import argparse
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import Meter
from PIL import Image
from torch.nn.functional import interpolate

from vin.data.recordings import ReadOptions, open_recording
from vin.data.recordings.text import OPENERS
from vin.exams.report import print_table

SMALL = 120, 160
CLIP = 32


def shrunk(rgb: np.ndarray, depth: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    colour = interpolate(torch.tensor(rgb).permute(2, 0, 1)[None] / 255, SMALL, mode="area")
    return colour, interpolate(torch.tensor(depth, dtype=torch.float32)[None, None], SMALL, mode="nearest-exact")


def plain_tum(folder: Path) -> None:
    for paths in zip(*(sorted((folder / name).iterdir()) for name in ("rgb", "depth")), strict=True):
        shrunk(*(np.asarray(Image.open(path)) for path in paths))


def plain_laser(folder: Path) -> None:
    for path in (*folder.glob("raw.*"), *folder.glob("corrected.*")):
        with OPENERS.get(path.suffix, open)(path, "rt") as file:
            np.array([[float(word) for word in line.split()[2:-2]] for line in file if line.startswith("FLASER")])


def plain_clip(path: Path, start: int) -> None:
    with np.load(path) as arrays:
        rgb, depth = (arrays[name][start : start + CLIP].copy() for name in ("rgb", "depth"))
    for frame in zip(rgb, depth, strict=True):
        shrunk(*frame)


def write_long_recording(path: Path, frames: int) -> None:
    """One random 640 x 480 frame, repeated as a view so that writing takes no memory."""
    random = np.random.default_rng(0)
    frame = {
        "rgb": random.integers(0, 256, (480, 640, 3), dtype=np.uint8),
        "depth": random.uniform(2, 2.01, (480, 640)).astype(np.float32),
        "world_from_camera": np.eye(4),
    }
    repeated: dict = {name: np.broadcast_to(array, (frames, *array.shape)) for name, array in frame.items()}
    np.savez(path, intrinsics=[[525, 0, 319.5], [0, 525, 239.5], [0, 0, 1]], up=[0, -1, 0], **repeated)


def open_and_read(path: Path, frames: slice = slice(None)) -> None:
    open_recording(path, ReadOptions(max_width=SMALL[1])).read(frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tum", type=Path, nargs="*", default=[], help="Freiburg folders with as many rgb as depth")
    parser.add_argument("--laser", type=Path, nargs="*", default=[], help="folders with raw.* and corrected.* logs")
    parser.add_argument("--frames", type=int, default=2000, help="of a temporary episode file, 2.2 MB each")
    parser.add_argument("--cpu_time", action="store_true", help="count processor time, for a machine that is shared")
    args = parser.parse_args()
    meter = Meter(cpu_time=args.cpu_time)

    with tempfile.TemporaryDirectory() as scratch:
        long, middle = Path(scratch, "long.npz"), args.frames // 2
        write_long_recording(long, args.frames)
        recording, starts = open_recording(long), range(0, args.frames, CLIP)
        streaming_s = sum(meter.timed(partial(recording.read, slice(t, t + CLIP)))[0] for t in starts)
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{args.frames} frames of 640 x 480, streamed whole: {streaming_s:.1f} s, process peak {peak_gb:.2f} GB")

        clip = partial(open_and_read, long, slice(middle, middle + CLIP))
        jobs: dict[str, tuple[Callable, Callable]] = {f"{CLIP} of those": (clip, partial(plain_clip, long, middle))}
        for folders, plain in ((args.tum, plain_tum), (args.laser, plain_laser)):
            jobs |= {folder.name: (partial(open_and_read, folder), partial(plain, folder)) for folder in folders}
        times = {name: [min(meter.timed(work)[0] for _ in range(2)) for work in works] for name, works in jobs.items()}
    rows = [{"job": name, "s": ours, "plain s": peer, "speed-up": peer / ours} for name, (ours, peer) in times.items()]
    print_table(rows, title="Open, check and read at 160 pixels across; the plain loops check and match nothing")


if __name__ == "__main__":
    main()
