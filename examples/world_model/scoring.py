"""The rollouts' marks, their curves and their animation."""

import io

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from vin.exams.report import mean_interval
from vin.exams.revisit.picture_marks import psnr
from vin.modules.lpips import Lpips

EVERY = 4  # frames, from one that is marked to the next; the last is marked
TILE, MARGIN = 96, 20  # pixels of the animation, which shows every second frame

Marks = dict[str, Tensor]  # [worlds, marked frames]


@torch.no_grad()
def mark(pictures: Tensor, truth: Tensor, lpips: Lpips | None) -> Marks:
    pictures, truth = (x[:, (x.shape[1] - 1) % EVERY :: EVERY] for x in (pictures, truth))
    marks = {"psnr": psnr((pictures - truth).square().sum((2, 3, 4)), truth[0, 0].numel())}
    if lpips is not None:
        marks["lpips"] = torch.stack([lpips(*pair).mean((1, 2)) for pair in zip(pictures, truth, strict=True)])
    return {name: x.cpu() for name, x in marks.items()}


def table_rows(marks: dict[str, Marks], noise: float) -> list[dict]:
    """Each memory's means, and the interval of how far they lie from vin's in the same worlds."""
    rows = []
    for memory, own in marks.items():
        rows.append({"noise": noise, "memory": memory})
        for name, values in own.items():
            apart = None if memory == "vin" else mean_interval((values - marks["vin"][name]).mean(1))
            rows[-1] |= {name: values.mean(), f"{name}_less_vin_interval": apart, f"{name}_last": values[:, -1].mean()}
            rows[-1][f"{name}_by_world"] = values.mean(1)
    return rows


def curves(marks: dict[float, dict[str, Marks]], frames: int) -> Figure:
    """Each mark along the rollout, at each noise."""
    names = list(next(iter(marks.values()))["vin"])
    figure = Figure(figsize=(4 * len(marks), 2.6 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), len(marks), sharex=True, sharey="row", squeeze=False)
    for name, row in zip(names, panels, strict=True):
        for (noise, memories), axes in zip(marks.items(), row, strict=True):
            for memory, own in memories.items():
                axes.plot(range((frames - 1) % EVERY + 1, frames + 1, EVERY), own[name].mean(0), label=memory)
            axes.set(title=f"odometry noise {noise:g}", xlabel="generated frame", ylabel=name)
    panels[0, 0].legend()
    return figure


def animation(rollouts: dict[str, dict[str, Tensor]]) -> bytes:
    """A GIF of the pictures ``[T, 3, H, W]`` of each named row and column."""
    columns, font, frames = next(iter(rollouts.values())), ImageFont.load_default(13), []
    length, _, side, _ = next(iter(columns.values())).shape
    side *= max(TILE // side, 1)
    for time in range((length - 1) % 2, length, 2):
        frame = Image.new("RGB", (len(columns) * (side + 2), len(rollouts) * (side + MARGIN) + MARGIN), "white")
        pen = ImageDraw.Draw(frame)
        pen.text((frame.width - 4, 3), f"frame {time + 1}", "black", font, "ra")
        for row, (title, pictures) in enumerate(rollouts.items()):
            top = row * (side + MARGIN) + MARGIN
            pen.text((2, top - MARGIN + 3), title, "black", font)
            for column, (name, picture) in enumerate(pictures.items()):
                tile = Image.fromarray((255 * picture[time]).round().byte().permute(1, 2, 0).cpu().numpy())
                frame.paste(tile.resize((side, side), Image.Resampling.NEAREST), (column * (side + 2), top))
                pen.text((column * (side + 2) + side // 2, frame.height - MARGIN + 3), name, "black", font, "ma")
        frames.append(frame.quantize(128, dither=Image.Dither.NONE))
    file, durations = io.BytesIO(), [160] * (len(frames) - 1) + [1500]
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return file.getvalue()
