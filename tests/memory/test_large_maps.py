"""On a large map a commit works on the nearby cells alone, which must change nothing."""

import pytest
import torch

from vin.data.worlds import LaserRanges, floor_plans
from vin.memory import LearnedMemory
from vin.memory.learned import associate, track, write


@pytest.fixture(scope="module")
def frames():
    ranges = LaserRanges(frames=40, beams=90, step=(0.5, 0.5), noise=(2, 2), exact_odometry_share=0)
    given = floor_plans(2, 0, ranges, stream="validation", dtype=torch.float64).frames()
    return given.replace(depth=given.depth * (given.depth < 4))


@pytest.fixture
def memory():
    torch.manual_seed(0)
    return LearnedMemory(0, "none", decoder_widths=(4,), matches=64, chunk=4).double().eval()


@torch.no_grad()
def test_copying_out_the_nearby_cells_gives_the_same_map_and_poses(memory, frames, monkeypatch):
    whole = memory(frames)
    for module in (write, track):
        monkeypatch.setattr(module, "MANY_CELLS", 0)
    split = memory(frames)
    torch.testing.assert_close(split.poses.t, whole.poses.t)
    ours, theirs = (memory.map_points(step.state) for step in (split, whole))
    torch.testing.assert_close(ours.points[ours.mask], theirs.points[theirs.mask])


@torch.no_grad()
def test_no_cell_that_a_frame_may_see_is_out_of_reach(memory, frames):
    shares = []

    def check(_, inputs):
        cells, _, chunk, poses, _ = inputs
        near, listed = associate.within_reach(cells, chunk, poses), associate.shortlist(cells, chunk, poses)
        assert near.gather(1, listed.row.flatten(1))[listed.mask.flatten(1)].all()
        shares.append(near[cells.mask].double().mean())

    with memory.writer.register_forward_pre_hook(check):
        memory(frames)
    assert shares[-1] < 0.9
