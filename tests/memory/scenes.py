"""Small scenes with true poses, in which a tracker can go wrong."""

import math

import torch

from vin.geometry import AngularCamera, PinholeCamera, PoseTW, rigid
from vin.memory import Frames


def cast(camera, world_from_camera, low, high, reach=40.0, texture=0.05, seed=0):
    """What a camera at ``world_from_camera`` ``[T, 4, 4]`` sees of the inside of a textured box."""
    random, size = torch.Generator().manual_seed(seed), (camera.height, camera.width)
    rays = camera.unproject(torch.ones(size)).reshape(-1, 3) @ world_from_camera[:, :3, :3].mT
    origin, walls = world_from_camera[:, None, :3, 3], torch.tensor(high).where(rays > 0, torch.tensor(low))
    depth = ((walls - origin) / rays).where(rays != 0, math.inf).amin(-1)
    depth = depth.where(depth < reach, 0)
    waves = torch.randn(3, 24, generator=random) * torch.logspace(-0.7, 0.6, 24)
    pattern = ((origin + depth[..., None] * rays) @ waves + 6 * torch.rand(24, generator=random)).sin()
    rgb = (0.5 + texture * pattern @ torch.randn(24, 3, generator=random)).clamp(0, 1).where(depth[..., None] > 0, 0.7)
    appearance = rgb.mT.unflatten(2, size)[None, :, : 3 * (camera.height > 1)]
    return Frames(appearance, depth.unflatten(1, size)[None], camera, world_from_camera[None])


def turned(*turn):
    return rigid.to_matrix(torch.tensor([*turn, 0.0, 0.0, 0.0]))


def open_ground(mount=(0, 0, 0), count=48, **more):
    """A straight walk over flat ground, seen from 1.6 m up."""
    t = torch.arange(float(count))
    poses = PoseTW.level_camera(0.05 * (t / 3).sin(), torch.stack([0.1 * t, 0.1 * (t / 5).sin(), 1.6 + 0 * t], -1))
    camera = PinholeCamera.from_fov(1.2, 64, 48)
    return cast(camera, poses.matrix() @ turned(*mount), [-1e4, -1e4, 0], [1e4] * 3, **more)


def room(mount=(0, 0, 0), count=48, camera=None, **more):
    """Round a room, forty frames to a turn. A camera nods as it goes."""
    camera, turn = camera or PinholeCamera.from_fov(1.2, 48, 36), torch.arange(float(count)) * math.tau / 40
    poses = PoseTW.level_camera(turn, 0.5 * torch.stack([turn.cos(), turn.sin(), 0 * turn], -1)).matrix()
    nods = 0.05 * (camera.height > 1) * (3 * turn).sin()[:, None] * torch.eye(6)[0]
    return cast(camera, rigid.retract(poses, nods) @ turned(*mount), [-3, -2, -1.3], [3, 2, 1.3], **more)


def scanned_room(mount=(0, 0, 0), count=48, **more):
    return room(mount, count, AngularCamera(math.pi, 180), **more)


def corridor(mount=(0, 0, 0), count=48, width=6.0, seed=0):
    """Between two bare walls, by a laser with 1 cm of noise."""
    t = torch.arange(float(count))
    poses = PoseTW.level_camera(0.05 * (t / 3).sin(), torch.stack([0.2 * t, 0 * t], -1)).matrix() @ turned(*mount)
    frames = cast(AngularCamera(math.pi, 180), poses, [-1e4, -width / 2, -1], [1e4, width / 2, 1], reach=50)
    noise = 0.01 * torch.randn(frames.depth.shape, generator=torch.Generator().manual_seed(seed))
    return frames.replace(depth=frames.depth + noise * (frames.depth > 0))


def drifted(frames, turn, shift, seed=0):
    """With odometry whose every step is off by so many radians and metres, on each axis that the sensor can see."""
    true = frames.odom_from_camera.matrix()[0]
    errors = torch.randn(len(true) - 1, 6, generator=torch.Generator().manual_seed(seed))
    errors *= torch.tensor([turn] * 3 + [shift] * 3) * (torch.arange(6) % 2 if frames.camera.height == 1 else 1)
    path = rigid.chain(true[0], rigid.retract(rigid.invert(true[:-1]) @ true[1:], errors))
    return frames.replace(odom_from_camera=rigid.as_rigid(torch.cat([true[:1], path])[None]))
