import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from vin.modules.lpips import Lpips, LpipsUnavailable


def test_it_agrees_with_torchmetrics_on_the_same_backbone(lpips, monkeypatch):
    from torchmetrics.functional.image import lpips as theirs

    monkeypatch.setattr(theirs, "_get_tv_model_features", lambda *_: nn.Sequential(*lpips.features))
    first, second = torch.rand(2, 2, 3, 24, 35)
    total, by_block = theirs._LPIPS(net="vgg", spatial=True)(first, second, retperlayer=True, normalize=True)
    assert_close(lpips(first, second), total[:, 0], atol=1e-4, rtol=1e-3)
    assert_close(Lpips(blocks=2)(first, second), sum(by_block[:2])[:, 0], atol=1e-4, rtol=1e-3)


def test_a_step_against_the_gradient_brings_a_picture_nearer(lpips):
    true, answer = torch.rand(1, 2, 3, 16, 16), torch.rand(1, 2, 3, 16, 16, requires_grad=True)
    distance = lpips(answer, true)
    distance.mean().backward()
    assert distance.shape == (1, 2, 16, 16) and not lpips(true, true).any()
    assert lpips(answer - 0.005 * answer.grad.sign(), true).mean() < distance.mean()
    assert all(weight.grad is None for weight in lpips.parameters())


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(LpipsUnavailable, match=r"vin-memory\[lpips\]"):
        Lpips()
