import math
from dataclasses import replace

import pytest
import torch

from vin.data.worlds import (
    LaserRanges,
    PictureWalk,
    RoomRanges,
    YardRanges,
    YardWalk,
    floor_plans,
    fresh_mazes,
    fresh_rooms,
    fresh_yards,
    ray_caster,
    training_rooms,
    training_yards,
)
from vin.errors import InputError

PICTURES = PictureWalk(12, 20, 12, noise=2, depth_noise=0.01, monocular=True)
WORLDS = pytest.mark.parametrize(
    ("make", "settings"),
    [
        (fresh_yards, YardWalk("kidnap", 2, 10, 2, 0.01)),
        (training_yards, YardRanges(frames=30)),
        (fresh_rooms, PICTURES),
        (fresh_mazes, PICTURES),
        (training_rooms, RoomRanges(12, 20, 12, monocular_share=0.5)),
        (floor_plans, LaserRanges(frames=30)),
    ],
)


def assert_same(one, other, outliers=0.0, tolerance=1e-9):
    def tensors(episode):
        frames = episode.frames()
        poses = episode.world_from_camera.tensor(), frames.odom_from_camera.tensor()
        return [tensor.double().cpu() for tensor in (episode.depth, frames.appearance, frames.depth, *poses)]

    for left, right in zip(tensors(one), tensors(other), strict=True):
        assert left.shape == right.shape
        assert (~torch.isclose(left, right, rtol=0, atol=tolerance)).sum() <= outliers * left.numel()


@WORLDS
def test_a_world_does_not_depend_on_its_batch(make, settings):
    batch = make(3, 7, settings, dtype=torch.float64)
    assert batch.frames().depth.dtype == batch.odom_from_camera.dtype == batch.appearance.dtype == torch.float64
    assert_same(batch[2:], make(1, 7, settings, first=2, dtype=torch.float64))
    assert not torch.equal(batch.depth[0], batch.depth[1])


@WORLDS
def test_streams_and_seeds_give_other_worlds(make, settings):
    keys = [(0, "exam"), (0, "validation"), (0, "training"), (1, "exam")]
    assert len({make(1, seed, settings, stream=stream).depth.sum().item() for seed, stream in keys}) == len(keys)


@WORLDS
def test_single_precision_under_autocast_gives_the_same_world(make, settings):
    with torch.autocast("cpu", torch.bfloat16):
        single = make(2, 1, settings)
    assert single.depth.dtype == single.appearance.dtype == single.frames().depth.dtype == torch.float32
    assert_same(single, make(2, 1, settings, dtype=torch.float64), 0.005, 2e-3)


@WORLDS
def test_only_culling_waits_for_the_device(make, settings, monkeypatch):
    monkeypatch.setattr(ray_caster, "_FEW_ON_GPU", ray_caster.MAX_SOLIDS)
    # The meta device holds no values, so any read-back fails, and so does any tensor left on the host.
    frames = make(2, 1, settings, device="meta").frames()
    assert frames.depth.is_meta and frames.appearance.is_meta and frames.odom_from_camera.t.is_meta


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@WORLDS
def test_a_gpu_makes_the_same_world(make, settings):
    on_gpu = make(3, 1, settings, device="cuda")
    assert on_gpu.depth.is_cuda and on_gpu.odom_from_camera.t.is_cuda
    assert_same(on_gpu, make(3, 1, settings), 0.005, 2e-3)


def test_a_longer_picture_walk_begins_with_the_shorter_one():
    short, long = (fresh_mazes(1, 0, replace(PICTURES, frames=n), dtype=torch.float64) for n in (12, 30))
    assert_same(long[:, :12], short)


@WORLDS
def test_too_much_is_refused_at_once(make, settings):
    with pytest.raises(InputError, match="fewer worlds"):
        make(10**9, 0, settings)
    with pytest.raises(InputError, match="at least 1"):
        make(0, 0, settings)


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        (YardWalk, "scene", "shove"),
        (YardWalk, "laps", 0),
        (YardWalk, "noise", -1),
        (YardWalk, "noise", math.nan),
        (YardWalk, "depth_noise", 1),
        (YardRanges, "size", (15, 10)),
        (YardRanges, "push_share", 25),
        (PictureWalk, "path", "spiral"),
        (PictureWalk, "fov_degrees", 1.4),
        (PictureWalk, "width", 0),
        (RoomRanges, "step", (5, 15)),
        (LaserRanges, "beams", 0),
        (LaserRanges, "noise", (0, math.inf)),
    ],
)
def test_a_bad_setting_is_named(settings, name, value):
    with pytest.raises(InputError, match=f"^{name}: got"):
        settings(**{name: value})
