"""Momentum whose steps are orthogonalised, after Jordan and others' Muon."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Moves each weight equally in every direction of its gradient. `torch.optim.Muon` refuses convolutions."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.02, "weight_decay": 0.0})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
                    step = orthogonalise(ahead.reshape(*weight.shape[:1] or (1,), -1)).reshape(weight.shape)
                    weight.detach().mul_(1 - group["lr"] * group["weight_decay"]).sub_(step, alpha=group["lr"])
        return loss


def orthogonalise(matrix: Tensor) -> Tensor:
    """``matrix`` with its singular values brought near 1, by five Newton-Schulz steps. Zero stays zero."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix gives the same
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
