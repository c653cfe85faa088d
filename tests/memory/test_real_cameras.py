"""What the learned memory does about depth networks, automatic exposure and surfaces that give no depth."""

import pytest
import torch

from vin.data.drift import add_drift
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Frames, LearnedMemory
from vin.memory.learned import read
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.unwarp import unwarp

CAMERA = PinholeCamera.from_fov(1.0, 32, 24)


@pytest.mark.parametrize(("noise", "share"), [(0, 0.4), (2, 0.8)])
@torch.no_grad()
def test_frames_that_disagree_are_unwarped(noise, share):
    walk = fresh_rooms(2, 0, PictureWalk(frames=9, width=48, height=48, monocular=True), stream="validation")
    state = LearnedMemory(trust_poses=True, chunk=9, points=48 * 48).observe(None, add_drift(walk, noise).frames())
    pending = state.contents["pending"]
    chunk, truth = Chunk.of(pending, state.camera, 3), walk.depth[:, 1:].flatten(2)
    factor, known = unwarp(chunk, PoseTW(pending["odometry"]), 3), chunk.nearest > 0
    before, after = ((depth / truth).log()[known].abs().median() for depth in (chunk.depth, chunk.depth * factor))
    assert after < share * before


@torch.no_grad()
def test_guesses_beyond_the_sensors_range_hide_nothing():
    # A far wall is measured from close by; then, out of range, it is seen again and again through a doorway.
    position = torch.tensor([[2.0, 0.0]] + [[0.0, 0.0]] * 12)[None]
    poses, depth = PoseTW.level_camera(torch.zeros(1, 13), position), torch.ones(1, 13, 24, 32)
    depth[:, 0], depth[:, 1:, 6:18, 8:24] = 4.0, 0.0
    memory = LearnedMemory(trust_poses=True, chunk=1, cell_size=0.03)
    state = memory.observe(None, Frames(torch.full((1, 13, 3, 24, 32), 0.5), depth, CAMERA, poses))
    assert memory.predict(state, PoseTW.identity(1)).coverage[0, 0, 10:14, 14:18].mean() > 0.5


@torch.no_grad()
def test_leaving_out_the_cells_beyond_the_view_changes_nothing(monkeypatch):
    walk = fresh_rooms(2, 0, PictureWalk(frames=30, width=20, height=14), stream="validation")
    memory = LearnedMemory(trust_poses=True)
    state = memory.observe(None, walk.frames())
    motion = walk.world_from_camera[:, -1].inverse() @ walk.world_from_camera[:, 12]
    culled = memory.predict(state, motion)
    monkeypatch.setattr(read, "in_view", lambda cells, *_: cells.mask)
    torch.testing.assert_close(vars(culled), vars(memory.predict(state, motion)), atol=1e-4, rtol=1e-4)
