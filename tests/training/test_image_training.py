import pytest
import torch
from torch.nn.functional import interpolate

from vin.training.muon import Muon, orthogonalise
from vin.training.place_images import camera_offset


@pytest.mark.parametrize(("across", "down"), [(0, 0), (1, -1)])
def test_the_offset_of_two_cameras_is_found_though_dark_and_bright_swap(across, down):
    scenes = interpolate(torch.rand(12, 1, 12, 24), (32, 64), mode="bicubic").clamp(0, 1)
    offset = camera_offset(scenes, 1 - scenes.roll((down, across), (2, 3)))
    assert offset.tolist() == pytest.approx([across, down, 0], abs=0.26)


def test_blank_frames_have_no_offset():
    assert camera_offset(*torch.zeros(2, 8, 1, 16, 16)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (9, 1)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(30 * matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), rtol=0, atol=1e-3)
    assert values.diag().min() > 0.65 and values.diag().max() < 1.25
    assert not orthogonalise(0 * matrix).any()


def test_muon_fits_a_kernel_whose_gradients_differ_a_hundredfold():
    target, scale = 0.2 * torch.randn(4, 2, 3, 3), torch.tensor([1, 1, 0.1, 0.01])[:, None, None, None]
    kernel = torch.zeros_like(target, requires_grad=True)
    optimizer = Muon([{"params": [kernel], "lr": 0.01}])
    for _ in range(200):
        optimizer.zero_grad()
        (scale * (kernel - target).square()).sum().backward()
        optimizer.step()
    assert (kernel - target).abs().max() < 0.03
