import pytest
import torch

from vin.modules import gaussian_process
from vin.modules.gaussian_process import SCALES, GaussianProcess, Samples


@pytest.fixture
def samples():
    torch.manual_seed(0)
    shapes = (5, 6, 2), (5, 6, 2), (5, 6, SCALES), (5, 6)
    offset, travel, likeness, precision = (torch.rand(shape, dtype=torch.float64) for shape in shapes)
    return Samples(2 * offset - 1, travel, likeness, 40 * precision)


def test_a_sample_without_precision_is_as_none(samples):
    process, precision = GaussianProcess(2).double(), samples.precision * (torch.arange(6) < 4)
    weights, left = process(samples._replace(precision=precision))
    torch.testing.assert_close((weights[:, :4], left), process(Samples(*(x[:, :4] for x in samples))))
    assert weights[:, 4:].abs().max() < 1e-12


def test_a_sure_sample_at_the_point_is_the_answer(samples):
    for values, sure in zip(samples, (0, 0, 1, 1e6), strict=True):
        values[:, 0] = sure
    weights, left = GaussianProcess(1).double()(samples)
    assert weights[:, 0].min() > 0.97 and left.max() < 0.002


def test_solving_in_parts_changes_neither_weights_nor_gradients(samples, monkeypatch):
    def solved():
        weights, left = GaussianProcess(2).double()(samples)
        return weights, left, torch.autograd.grad(weights.square().sum(), samples.offset)

    samples.offset.requires_grad_()
    whole = solved()
    monkeypatch.setattr(gaussian_process, "_AT_ONCE", 72)
    torch.testing.assert_close(solved(), whole)
