"""What the learned memory does about depth networks, automatic exposure and surfaces that give no depth."""

from dataclasses import replace

import pytest
import torch
from vin.memory.learned.calibration import Calibration

from vin.data.drift import add_drift
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.geometry import PinholeCamera, PoseTW
from vin.memory import Frames, LearnedMemory
from vin.memory.learned import reading
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.unwarp import unwarp

CAMERA = PinholeCamera.from_fov(1.0, 32, 24)


def facing_a_wall(sideways):
    position = torch.stack([torch.zeros_like(sideways), sideways], -1)[None]
    return PoseTW.level_camera(torch.zeros(1, len(sideways)), position)


@pytest.mark.parametrize(("noise", "share"), [(0, 0.4), (2, 0.8)])
@torch.no_grad()
def test_frames_that_disagree_are_unwarped(noise, share):
    walk = fresh_rooms(2, 0, PictureWalk(frames=9, width=48, height=48, monocular=True), stream="validation")
    state = LearnedMemory(trust_poses=True, chunk=9).observe(None, add_drift(walk, noise).frames())
    pending = state.contents["pending"]
    chunk, truth = Chunk.of(pending, state.camera, 3), walk.depth[:, 1:].flatten(2)
    factor, known = unwarp(chunk, PoseTW(pending["odometry"]), 3), chunk.nearest > 0
    before, after = ((depth / truth).log()[known].abs().median() for depth in (chunk.depth, chunk.depth * factor))
    assert after < share * before


@pytest.mark.parametrize("automatic", [0.0, 0.8])
@torch.no_grad()
def test_an_automatic_exposure_is_noticed(automatic):
    poses, depth = facing_a_wall(0.25 * torch.arange(40.0)), torch.full((1, 40, 24, 32), 1.5)
    along = poses[:, :, None, None].transform(CAMERA.unproject(depth))[..., 1]
    light = (0.3 * (0.9 * (1.7 * along).sin()).exp())[:, :, None].expand(-1, -1, 3, -1, -1)
    shown = light * (0.3 / light.mean((2, 3, 4), keepdim=True)) ** automatic
    state = LearnedMemory(trust_poses=True, chunk=3, temper=True).observe(None, Frames(shown, depth, CAMERA, poses))
    fit, metering = Calibration.of(state.contents["record"])
    if automatic:
        assert fit < 0.1 and metering == pytest.approx(automatic, abs=0.2)
    else:
        assert fit > 0.99 and metering < 0.01


@pytest.mark.parametrize(("flicker", "warp"), [(0.0, 0.02), (0.3, 0.0), (0.3, 0.03)])
@torch.no_grad()
def test_only_a_map_that_is_off_in_colour_and_shape_falls_back_on_its_cells(flicker, warp):
    colours = (0.5 + flicker * (-1) ** torch.arange(5.0)).view(1, 5, 1, 1, 1).expand(-1, -1, 3, 24, 32)
    memory = LearnedMemory(trust_poses=True, chunk=1, plain_share=1.0)
    memory.reader.decoder.net.out.bias[:3] += 1  # a decoder that is too bright
    state = memory.observe(None, Frames(colours, torch.ones(1, 5, 24, 32), CAMERA, facing_a_wall(torch.zeros(5))))
    state = replace(state, contents={**state.contents, "warp": torch.tensor([warp])})
    view = memory.predict(state, PoseTW.identity(1))
    excess = view.appearance.mean() - view.features[:, :, :3].mean() / view.coverage.mean()
    assert excess == pytest.approx(0 if flicker and warp else 0.2, abs=0.02)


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
    memory = LearnedMemory(trust_poses=True, decoder_widths=(8,), sharpener_widths=(8,))
    state = memory.observe(None, walk.frames())
    motion = walk.world_from_camera[:, -1].inverse() @ walk.world_from_camera[:, 12]
    culled = memory.predict(state, motion)
    monkeypatch.setattr(reading, "in_view", lambda cells, *_: cells.mask)
    torch.testing.assert_close(vars(culled), vars(memory.predict(state, motion)), atol=1e-4, rtol=1e-4)
