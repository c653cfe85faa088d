import torch

from vin.geometry import PoseTW
from vin.mapping.survey import follow_keyframes


def along_x(positions):
    positions = torch.as_tensor(positions, dtype=torch.float64)
    return PoseTW.from_yaw(0 * positions, torch.stack([positions, 0 * positions], -1))


def test_frames_move_with_their_nearest_keyframe():
    path = follow_keyframes(along_x(range(9)), torch.tensor([1, 6]), along_x([1.0, 6.1]))
    assert torch.allclose(path.t[:, 0], along_x([0, 1, 2, 3, 4.1, 5.1, 6.1, 7.1, 8.1]).t[:, 0])


def test_a_closure_between_two_keyframes_leaves_no_jump():
    # The memory was 5 m off until frame 8, and has since moved its first keyframe back.
    believed = along_x([5 + frame / 10 if frame < 8 else frame / 10 for frame in range(10)])
    path = follow_keyframes(believed, torch.tensor([0, 9]), along_x([0.0, 0.9]))
    assert torch.allclose(path.t[:, 0], torch.arange(10, dtype=torch.float64) / 10)
