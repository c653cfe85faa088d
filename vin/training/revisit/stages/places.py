"""The place encoder, the place head and the soft matcher learn on pairs of frames whose true poses are known."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vin.data.episode import Episode
from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera, PoseTW
from vin.geometry.z_buffer import find_pixels
from vin.memory import LearnedMemory, Memory
from vin.memory.learned.close import Closer
from vin.memory.learned.grids import at_most, resize_depth, size_of, working_size
from vin.memory.learned.recognise import by_channel, describe
from vin.modules.filters import smooth
from vin.modules.place_features import Described, sparse
from vin.modules.soft_matches import QUERIES, spread_at
from vin.modules.table import Table
from vin.training.revisit.stages.base import Feed, Stage

_SAME, _OTHER = 0.3, 0.08  # overlaps above which two frames show one place, and below which they do not
_FRAMES, _PIXELS, _PROBES = 48, 400, 48  # kept of a walk; of a frame, and its points, to measure overlap by
_ALONE = 2  # frames in a step that have no partner


def closer_of(memory: Memory) -> Closer:
    if not isinstance(memory, LearnedMemory):
        raise InputError("it needs a LearnedMemory")
    return memory.closer


def relit(rgb: Tensor) -> Tensor:
    """``[N, ..., 3, H, W]``, each of the N as on another day: its own exposure, white balance and contrast."""

    def draw(channels: int) -> Tensor:
        return torch.randn(len(rgb), *[1] * (rgb.ndim - 4), channels, 1, 1, device=rgb.device)

    return (rgb.clamp_min(0) ** (0.12 * draw(1)).exp() * (0.2 * draw(1) + 0.05 * draw(3)).exp()).clamp_max(1)


@dataclass(frozen=True)
class Walk:
    rows: Table  # [1, T], with the columns that `describe` reads
    camera: Camera
    poses: PoseTW  # [T]
    overlap: Tensor  # [T, T]

    @classmethod
    def of(cls, episode: Episode) -> Walk:
        """Of an ``episode`` with one walk."""
        count = episode.length if episode.mask is None else int(episode.mask.sum())
        episode = episode[:, torch.randperm(count)[:_FRAMES]]
        frames = episode.frames().cleaned()
        size = working_size(size_of(frames.depth))
        camera = frames.camera.resized(size[1], size[0])
        columns = {"picture": frames.appearance.half(), "picture_depth": resize_depth(frames.depth, size)}
        columns |= {"intrinsics": camera.intrinsics} if isinstance(camera, PinholeCamera) else {}
        columns |= {} if frames.colour is None else {"grey": frames.colour.mean(2)}
        return cls(Table(columns, frames.mask), camera, episode.world_from_camera[0], overlaps(episode))


def overlaps(episode: Episode) -> Tensor:
    """``[T, T]``: about the share of each of two frames that the other shows, from a like direction and distance."""
    size = at_most(size_of(episode.depth), _PIXELS)
    depth, camera = resize_depth(episode.depth.nan_to_num(), size), episode.camera.resized(size[1], size[0])
    points, poses = sparse(camera.unproject(depth)[0], _PROBES), episode.world_from_camera[0]
    known, world = points.any(2), poses[:, None].transform(points)
    rays = world.flatten(0, 1) - poses.t[:, None]
    pixel, distance, inside = find_pixels(camera.project((rays @ poses.R)[None]), camera, known.flatten())
    shown = inside & ((depth.flatten(2).gather(2, pixel) - distance).abs() < 0.1 * distance)
    own = (world - poses.t[:, None]).flatten(0, 1)
    alike = (rays * own).sum(2).relu() / rays.square().sum(2).maximum(own.square().sum(1)).clamp_min(1e-6)
    share = (shown[0] * alike).unflatten(1, known.shape).sum(2) / known.sum(1).clamp_min(1)
    return (share * share.T).sqrt()


@dataclass(kw_only=True)
class PlacesStage(Stage):
    """Up to 48 frames of each walk stay on the device.

    Args:
        batches: The batches of walks that are kept.
        pairs: Of one walk's frames, in a step. Each pair's frames are the other pairs' wrong places.
    """

    trains = ("closer.encoder.*", "closer.matcher.*", "closer.compatibility.*")
    batches: int = 100
    pairs: int = 6

    def __post_init__(self) -> None:
        self.require_counts("steps", "batches", "pairs")

    def check(self, memory: Memory) -> None:
        closer_of(memory)

    def prepare(self, memory: Memory, feed: Feed) -> None:
        self.walks = dict[str, list[Walk]]()
        for batch in feed.batches(self.batches):
            walks = (Walk.of(batch.episode[item : item + 1]) for item in range(len(batch.episode.depth)))
            self.walks.setdefault(batch.source, []).extend(walks)

    def losses(self, memory: Memory, feed: Feed, step: int) -> dict[str, Tensor]:
        closer, walks = closer_of(memory), self.walks[feed.choose(list(self.walks))]
        walk = walks[int(torch.randint(len(walks), ()))]
        # Nearly equal views teach little, so the partners that are favoured overlap by about half.
        suits = (walk.overlap > _SAME) * (1.05 - walk.overlap).fill_diagonal_(0) + 1e-6
        first = suits.amax(1).multinomial(self.pairs + _ALONE, replacement=len(suits) < self.pairs + _ALONE)
        index = torch.cat([first[: self.pairs], suits[first[: self.pairs]].multinomial(1)[:, 0], first[self.pairs :]])
        rows = walk.rows.map(lambda x: x[:, index])
        picture = rows["picture"][0].float()
        if closer.settings.is_colour:
            picture = relit(picture[:, torch.randperm(3)])
            picture = picture.lerp(smooth(smooth(picture)), torch.rand_like(picture[:, :1, :1, :1]) ** 3)
        with torch.autocast(feed.device.type, enabled=False):
            seen, poses = describe(closer.encoder, rows.update(picture=picture[None]), walk.camera), walk.poses[index]
            ours, theirs = slice(self.pairs), slice(self.pairs, 2 * self.pairs)
            motion = poses[theirs].inverse() @ poses[ours]
            return {
                "recognition": recognition_loss(closer, seen.descriptors, walk.overlap[index][:, index]),
                "matching": matching_loss(closer, seen.at(ours), seen.at(theirs), motion),
            }


def recognition_loss(closer: Closer, descriptors: Tensor, overlap: Tensor) -> Tensor:
    """Each frame is to give its mass to the others that show its place, or to none of them."""
    others = ~torch.eye(len(overlap), dtype=torch.bool, device=overlap.device)
    right = others & (overlap > _SAME)
    stored = Table({"descriptors": descriptors[None]}, others.new_ones(1, len(overlap)))
    channels = by_channel(stored["descriptors"], stored)
    log_prob = closer.compatibility(channels, channels, (right | others & (overlap < _OTHER))[None]).log_prob[0]
    target = pad(overlap * right, (0, 1))
    target[:, -1] = ~right.any(1)
    return -(log_prob.where(target > 0, 0) * target / target.sum(1, keepdim=True)).sum(1).mean()


def matching_loss(closer: Closer, ours: Described, theirs: Described, theirs_from_ours: PoseTW) -> Tensor:
    """Each point is to give its mass to those at its true position, or to none of them if it is not shown."""
    points, keys = sparse(ours.points, QUERIES), theirs.points.flatten(1, 2)
    moved = theirs_from_ours[:, None].transform(points)
    apart = (torch.cdist(moved, keys) / spread_at(moved)[..., None]).masked_fill(~keys.any(2)[:, None], torch.inf)
    nearest, index = apart.topk(min(4, keys.shape[1]), largest=False)
    log_prob, known = closer.matcher.log_prob(ours, theirs), points.any(2)
    shown, hidden = known & (nearest[..., 0] < 1), known & (nearest[..., 0] > 3)
    found = (log_prob.gather(2, index) - nearest.clamp_max(10).square()).logsumexp(2)
    return -(found.where(shown, 0).sum() + 0.3 * log_prob[..., -1].where(hidden, 0).sum()) / shown.sum().clamp_min(50)
