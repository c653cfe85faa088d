"""The rivals that resample pictures, on a papered wall whose views are known in closed form."""

import pytest
import torch
from torch.testing import assert_close

from vin.errors import InputError
from vin.geometry import AngularCamera, PinholeCamera, PoseTW, rigid
from vin.memory import Frames, Queries, load_memory

CAMERA = PinholeCamera.from_fov(1.0, 32, 24)


def wall(motions, channels=3):
    """Frames of the plane z = 2, from poses given as rotation vectors and translations ``[T, 6]``."""
    poses = PoseTW.from_matrix(rigid.to_matrix(motions))
    rays = poses[:, None, None].rotate(CAMERA.unproject(torch.ones(24, 32)))
    depth = (2 - poses.t[:, None, None, 2]) / rays[..., 2]
    points = poses.t[:, None, None] + depth[..., None] * rays
    waves = 6 * torch.randn(3, 4 * channels, generator=torch.Generator().manual_seed(0))
    pattern = (points @ waves).sin().unflatten(-1, (channels, 4)).mean(-1).movedim(-1, 1)
    return Frames((0.5 + 0.4 * pattern if channels == 3 else pattern)[None], depth[None], CAMERA, poses[None])


def sideways(places):
    return torch.as_tensor(places)[:, None] * torch.tensor([0, 0.1, 0.05, 1, 0.2, 0])


def ask(memory, frames, target):
    motion = frames.odom_from_camera[:, -1:].inverse() @ target.odom_from_camera
    return memory(frames, Queries(torch.tensor([[frames.mask.shape[1] - 1]]), motion)).view


@pytest.mark.parametrize("channels", [3, 7])
@pytest.mark.parametrize(("name", "depth_tolerance"), [("warp", 0.02), ("sweep", 0.15)])
def test_a_view_between_stored_ones_is_far_nearer_the_truth_than_any_of_them(name, depth_tolerance, channels):
    frames, target = wall(sideways([-0.45, -0.15, 0.15, 0.45]), channels), wall(sideways([0.0]), channels)
    view = ask(load_memory(name), frames if name == "warp" else frames.replace(depth=None), target)
    best_stored = (frames.appearance - target.appearance).square().mean((2, 3, 4)).min()
    assert (view.appearance - target.appearance).square().mean() < best_stored / 20
    assert (view.depth - target.depth).abs().median() < depth_tolerance


def test_warp_gives_a_mosaic_one_exposure():
    frames, target = wall(sideways([-0.3, 0.4])), wall(sideways([0.0]))
    dimmed = frames.replace(appearance=frames.appearance * torch.tensor([1, 0.6])[:, None, None, None])
    ratio = ask(load_memory("warp"), dimmed, target).appearance / target.appearance
    assert ratio[..., :4].median() == pytest.approx(float(ratio[..., -4:].median()), abs=0.02)


@pytest.mark.parametrize("scale", [0.01, 100])
def test_sweep_gives_the_same_view_at_any_scale(scale):
    def scaled(frames, by):
        poses = frames.odom_from_camera
        return frames.replace(depth=None, odom_from_camera=PoseTW.from_Rt(poses.R, poses.t * by))

    frames, target = wall(sideways([-0.45, -0.15, 0.15, 0.45])), wall(sideways([0.05]))
    metric, other = (ask(load_memory("sweep"), scaled(frames, by), scaled(target, by)) for by in (1, scale))
    assert_close(other.appearance, metric.appearance, atol=2e-3, rtol=0)
    assert_close(other.depth / scale, metric.depth, atol=0, rtol=0.01)


@pytest.mark.parametrize(("budget", "kept"), [({"share": 0.25}, 6), ({"capacity": 5}, 5)])
def test_a_budget_is_spent_on_where_the_camera_moved(budget, kept):
    places = torch.cat([torch.zeros(16), torch.linspace(0.1, 0.8, 8)])
    stored = load_memory("warp", **budget).observe(None, wall(sideways(places))).contents["frames"]
    assert stored.mask.sum() == kept and (PoseTW(stored["pose"]).t[0, :, 0] == 0).sum() == 1


def test_track_finds_the_poses_whatever_the_split_and_the_mask():
    frames = wall(0.03 * torch.randn(5, 6).cumsum(0))
    true, blind = frames.odom_from_camera, frames.replace(odom_from_camera=None)
    memory = load_memory("track")
    found = memory(blind).poses
    assert_close(found.tensor(), (true[:, :1].inverse() @ true).tensor(), atol=0.02, rtol=0)
    state = memory.observe(None, blind[:, :2])
    rest = blind[:, [2, 0, 3, 4]].replace(mask=torch.tensor([[True, False, True, True]]))
    assert_close(memory(rest, None, state).poses[:, [0, 2, 3]].tensor(), found[:, 2:].tensor())


@pytest.mark.parametrize("name", ["warp", "sweep", "track"])
def test_strips_are_refused(name):
    strip = Frames(torch.ones(1, 1, 2, 1, 8), torch.ones(1, 1, 1, 8), AngularCamera(1.0, 8), PoseTW.identity(1, 1))
    with pytest.raises(InputError, match="pinhole"):
        load_memory(name)(strip)
