import pytest
import torch

from vin.data.worlds import PictureWalk, fresh_rooms
from vin.geometry import PoseTW
from vin.memory import LearnedMemory


def by_frame(path, item):
    kept = path.mask[item]
    return dict(zip(path.frame[item, kept].tolist(), path.pose.tensor()[item, kept], strict=True))


@pytest.mark.parametrize("frames_in_a_call", [1, 12])
@torch.no_grad()
def test_trusted_frames_go_on_from_the_tracked_ones_and_leave_them_where_they_were(frames_in_a_call):
    frames = fresh_rooms(2, 0, PictureWalk(32, 24, 24, noise=8), stream="validation").frames()
    tracker, trusting = LearnedMemory(), LearnedMemory(trust_poses=True)
    tracked = state = tracker.observe(None, frames[:, :20])
    assert tracked.contents["pending"].mask.any()
    for start in range(20, 32, frames_in_a_call):
        state = trusting.observe(state, frames[:, start : start + frames_in_a_call])

    before, after, odometry = tracker.trajectory(tracked), trusting.trajectory(state), frames.odom_from_camera
    for item in range(2):
        ours, theirs = by_frame(before, item), by_frame(after, item)
        for frame in ours.keys() & theirs.keys():
            torch.testing.assert_close(theirs[frame], ours[frame], atol=1e-4, rtol=0)
        last = PoseTW(ours[19]) @ odometry[item, 19].inverse() @ odometry[item, 31]
        torch.testing.assert_close(theirs[31], last.tensor(), atol=1e-4, rtol=0)
