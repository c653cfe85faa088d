"""Small learned corrections to hand-set decisions."""

import torch
from torch import Tensor, nn


class Head(nn.Module):
    """Maps cues ``[..., inputs]`` to log-scale corrections ``[..., outputs]``, which start near zero.

    A head that is not ``learned`` ignores its cues and keeps one trainable constant per output: the control that
    the learned one has to beat. Outputs stay within ``limit``, since they also sway decisions that pass no gradient.
    """

    def __init__(self, inputs: int, outputs: int, learned: bool = True, width: int = 16, limit: float = 3.0) -> None:
        super().__init__()
        self.learned, self.limit = learned, limit
        self.constant = nn.Parameter(torch.zeros(outputs))
        self.hidden, self.out = nn.Linear(inputs, width), nn.Linear(width, outputs, bias=False)
        with torch.no_grad():
            self.out.weight.mul_(0.05)
        for layer in (self.hidden, self.out):
            layer.requires_grad_(learned)

    def forward(self, cues: Tensor) -> Tensor:
        output: Tensor = self.constant
        if self.learned:
            # The cues describe the situation; no gradient should push the geometry to suit a head.
            output = output + self.out(self.hidden(cues.detach()).relu())
        return (self.limit * (output / self.limit).tanh()).expand(*cues.shape[:-1], -1)
