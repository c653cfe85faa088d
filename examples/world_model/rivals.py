"""What world models use in place of vin. Each gives a view and stored frames, so the same generator takes them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from examples.world_model.model import Memories
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Contents, Context, Frames, Memory, MemoryState, Queries, Step, Table, View
from vin.memory.handwritten import WarpMemory
from vin.memory.handwritten.image_based import Bank
from vin.memory.handwritten.reader import Cloud, draw, lift, paint

PROBES = (8, 6)  # columns and rows of the rays by which fields of view are compared
PROBE_DEPTHS = (1.0, 2.0, 4.0)  # metres
NEW_VIEW = 0.5  # radians


class LastFrame(Memory):
    """No memory: the view is the latest frame, moved by the action through its own depth.

    The rivals serve `roll_out` alone, which asks one question after a call's last frame and has one camera.
    """

    def run(self, frames: Frames, queries: Queries, state: MemoryState) -> Step:
        poses = frames.odom_from_camera
        if frames.mask.numel():
            state = replace(state, contents=self.store(state.contents, frames), pose=poses[:, -1])
        if not queries.mask.numel():
            return Step(View(frames.appearance[:, :0]), state, poses)
        stored, target = state.contents["frames"], state.pose[:, None] @ queries.current_from_target
        from_frame = target.inverse() @ PoseTW(stored["pose"])
        cameras = queries.camera.expand(*from_frame.shape)
        banks = [Bank(stored["colour"][i], stored["depth"][i], cameras[i], from_frame[i]) for i in range(len(target.t))]
        first, *others = (WarpMemory().render(bank[-1:], bank.camera[0]) for bank in banks)
        moved = first.map(lambda *images: torch.stack(images)[:, None], *others)
        view, context = self.recall(state.contents, banks, moved, target, queries)
        return Step(view, state, poses, context=context)

    def store(self, contents: Contents, frames: Frames) -> Contents:
        columns = {"colour": frames.appearance, "depth": frames.depth, "pose": frames.odom_from_camera.tensor()}
        new = Table(columns, frames.mask)
        return {"frames": contents["frames"].append(new) if contents else new}

    def recall(
        self, contents: Contents, banks: list[Bank], moved: View, target: PoseTW, queries: Queries
    ) -> tuple[View, Context]:
        return moved, _context(moved, 0 * moved.coverage, banks, queries.context)


class FieldOfView(LastFrame):
    """As WorldMem: also the stored frames whose fields of view best cover the target's, with their poses.

    They are turned to face as the target does, which takes no depth, and which a small U-Net could not learn.

    Args:
        only_new: Retrieve a frame only if no earlier one had a like view. Generated ones would else crowd out the real.
    """

    def __init__(self, only_new: bool = False) -> None:
        super().__init__()
        self.only_new = only_new

    def store(self, contents: Contents, frames: Frames) -> Contents:
        kept = frames.mask
        if self.only_new:
            apart = frames.odom_from_camera.inverse() @ PoseTW(contents["frames"]["pose"])
            angle = torch.hypot(apart.t.norm(dim=2) / PROBE_DEPTHS[1], apart.R[..., 2, 2].clamp(-1, 1).acos())
            kept = ~(contents["kept"] & (angle < NEW_VIEW)).any(1, keepdim=True)
        return {**super().store(contents, frames), "kept": torch.cat([contents["kept"], kept], 1) if contents else kept}

    def recall(
        self, contents: Contents, banks: list[Bank], moved: View, target: PoseTW, queries: Queries
    ) -> tuple[View, Context]:
        first, *others = (
            _turned(bank, _covering(bank, kept, queries.context))
            for bank, kept in zip(banks, contents["kept"], strict=True)
        )
        return moved, first.map(lambda *parts: torch.stack(parts)[:, None], *others)


class PointCloud(LastFrame):
    """As Spatia and GEN3C: the view is a z-buffered cloud of the frames' pixels. The moved frame comes beside it.

    Args:
        only_gaps: Add just the points that the cloud lacks. Generated ones would else creep in front of the real.
    """

    def __init__(self, only_gaps: bool = False) -> None:
        super().__init__()
        self.only_gaps = only_gaps

    def store(self, contents: Contents, frames: Frames) -> Contents:
        points = lift(frames.appearance, frames.depth, frames.camera, frames.odom_from_camera)
        new = Table({"position": points.position, "colour": points.appearance}, points.mask)
        if self.only_gaps:
            new = new.keep(_draw(contents, frames.odom_from_camera, frames.camera).coverage.flatten(1) == 0).compact()
        return {**super().store(contents, frames), "cloud": contents["cloud"].append(new) if contents else new}

    def recall(
        self, contents: Contents, banks: list[Bank], moved: View, target: PoseTW, queries: Queries
    ) -> tuple[View, Context]:
        view = paint(_draw(contents, target, queries.camera), moved.appearance.mean((1, 3, 4)), blur=0, blend=0)
        return view, _context(moved, moved.coverage, banks, queries.context)


def rival_memories() -> dict[str, Memories]:
    return {
        "no memory": Memories(LastFrame(), LastFrame()),
        "field of view": Memories(FieldOfView(), FieldOfView(only_new=True)),
        "cloud": Memories(PointCloud(), PointCloud(only_gaps=True)),
    }


def _draw(contents: Contents, target: PoseTW, camera: PinholeCamera) -> View:
    cloud = contents["cloud"]
    return draw([Cloud(cloud["position"], cloud["colour"], cloud.mask)], target, camera, 3)


def _context(moved: View, visible: Tensor, banks: list[Bank], count: int) -> Context:
    """The latest frame in the first of ``count`` slots."""
    poses = PoseTW.stack([bank.target_from_frame[-1:] for bank in banks])[:, None].expand(len(banks), 1, count)
    frame = torch.full(poses.shape, len(banks[0]) - 1, device=visible.device)
    warped = moved.appearance[:, :, None].expand(-1, -1, count, -1, -1, -1)
    return Context(frame, poses, warped, pad(visible[:, :, None], (0, 0, 0, 0, 0, count - 1)), 0.0 * frame)


def _covering(bank: Bank, kept: Tensor, count: int) -> Tensor:
    """Greedily, the frames that hold most of the points in the target's view that none before holds; near ones win."""
    depths = bank.depth.new_tensor(PROBE_DEPTHS)[:, None, None].expand(-1, *PROBES[::-1])
    grid, depth = bank.locate(bank.camera[0].resized(*PROBES).unproject(depths))
    holds = ((grid.abs().amax(-1) < 1) & (depth > 0)).flatten(1).float()
    worth, wanted, chosen = kept * (-4 * bank.distance).exp(), torch.ones_like(holds[0]), []
    for _ in range(count):
        chosen.append(((holds @ wanted + 1e-6) * worth).argmax())
        wanted, worth[chosen[-1]] = wanted * (1 - 0.8 * holds[chosen[-1]]), 0
    return torch.stack(chosen)


def _turned(bank: Bank, chosen: Tensor) -> Context:
    bank = bank[chosen]
    grid, depth = bank.locate(bank.camera[0].unproject(torch.full_like(bank.depth[0], 1e4)))
    warped = grid_sample(bank.appearance, grid.clamp(-2, 2), "bicubic", "border", align_corners=False)
    visible = ((grid.abs().amax(-1) < 1) & (depth > 0)).float()
    return Context(chosen, bank.target_from_frame, warped, visible, 0.0 * chosen)
