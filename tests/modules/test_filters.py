import pytest
import torch
from torch.nn.functional import interpolate

from vin.modules.filters import resize, sample


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_deterministic_sampling_is_grid_sample(mode):
    torch.manual_seed(0)
    images, position = torch.rand(2, 3, 2, 5, 7).double(), 2.6 * torch.rand(2, 3, 2, 4, 6).double() - 1.3
    inputs, upstream = (images.requires_grad_(), position.requires_grad_()), torch.rand(2, 3, 2, 4, 6).double()

    def sampled(deterministic):
        torch.use_deterministic_algorithms(deterministic)
        try:
            values = sample(*inputs, mode)
        finally:
            torch.use_deterministic_algorithms(False)
        return values, *torch.autograd.grad(values, inputs, upstream)

    torch.testing.assert_close(sampled(True), sampled(False))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("before", [(12, 16), (250, 331)])
@pytest.mark.parametrize("size", [(7, 9), (20, 33), (413, 500)])
def test_resizing_is_interpolation(mode, before, size):
    images = torch.rand(2, 3, *before).double()
    expected = interpolate(images, size, mode=mode, antialias=size < before)
    torch.testing.assert_close(resize(images, size, mode), expected)


def test_a_linear_ramp_goes_on_to_the_border():
    ramp = (torch.arange(4.0) + 0.5).expand(3, 4) / 4
    torch.testing.assert_close(resize(ramp, (6, 12), "linear"), (torch.arange(12.0) + 0.5).expand(6, 12) / 12)
