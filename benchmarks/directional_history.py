"""Time QhDirectionalHistory beside composing whole poses for every pair and masking afterwards."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from e3nn import o3
from measuring import Meter
from torch import Tensor

from vin.exams.report import print_table
from vin.geometry import PoseTW
from vin.geometry.target_frame import TargetCurrentFrame
from vin.modules.causal_history import causal_history_mask, history_ages, history_from_trajectory
from vin.modules.qh_directional_history import QhDirectionalHistory, QhDirectionalHistoryConfig

HALF_LIFE_S = 20.0


class Problem:
    """Random histories, stored in full ``[B, S, S, 12]`` so that neither side gains from a view."""

    def __init__(self, batch: int, steps: int, lmax: int, recency: bool, device: str) -> None:
        def poses(*shape: int) -> PoseTW:
            return PoseTW.from_Rt(o3.rand_matrix(*shape), torch.randn(*shape, 3)).to(device)

        settings: dict = {"weighting": "exponential_recency", "recency_half_life_s": HALF_LIFE_S} if recency else {}
        self.module = QhDirectionalHistory(QhDirectionalHistoryConfig(lmax=lmax, **settings))
        self.history = PoseTW(history_from_trajectory(poses(batch, steps)).tensor().contiguous())
        self.root, self.frame = poses(batch), poses(batch, steps)
        self.step_mask = torch.ones(batch, steps, dtype=torch.bool, device=device)
        self.mask = causal_history_mask(self.step_mask)
        self.ages = history_ages(torch.rand(batch, steps, device=device).cumsum(1)) if recency else None

    def vin(self) -> Tensor:
        return self.module(
            self.history,
            self.mask,
            self.step_mask,
            root_pose_world=self.root,
            target_current_frame=TargetCurrentFrame(self.frame),
            history_age_s=self.ages,
        ).values

    def whole_poses(self) -> Tensor:
        """It checks nothing, stays in float32 and lets NaN in padding through, which all favour it."""
        centres = ((self.frame.inverse() @ self.root[:, None])[:, :, None] @ self.history).t
        radii, harmonics = centres.norm(dim=-1, keepdim=True), self.module.basis(centres)

        def mean(values: Tensor, support: Tensor) -> Tensor:
            weights = support.float()
            if self.ages is not None:
                ages = self.ages.where(support, 1e30)
                weights = weights * torch.exp2((ages.amin(-1, keepdim=True) - ages) / HALF_LIFE_S)
            return (weights[:, :, None] @ values).squeeze(2) / weights.sum(2, True).clamp_min(1)

        radius = mean(radii, self.mask)
        spread = mean((radii - radius[:, :, None]).square(), self.mask).clamp_min(1e-20).sqrt()
        moments = mean(harmonics, self.mask & (radii[..., 0] > 1e-6))
        return torch.cat([moments, radius, spread, self.mask.sum(2, True)], -1)

    def run(self, method: Callable[[], Tensor], backward: bool) -> None:
        leaves = [poses.tensor().requires_grad_(backward) for poses in (self.history, self.root, self.frame)]
        values = method()
        if backward:
            torch.autograd.grad(values.sum(), leaves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("batch", 8), ("steps", 256), ("lmax", 3), ("repeats", 9)):
        parser.add_argument(f"--{name}", type=int, default=default)
    Meter.add_options(parser)
    args = parser.parse_args()
    torch.manual_seed(0)
    meter, rows = Meter(args.device, args.cpu_time), []
    for recency, backward in product((False, True), repeat=2):
        problem = Problem(args.batch, args.steps, args.lmax, recency, args.device)
        torch.testing.assert_close(problem.vin(), problem.whole_poses(), atol=1e-3, rtol=1e-4)
        works = [partial(problem.run, method, backward) for method in (problem.vin, problem.whole_poses)]
        ours_ms, peer_ms = meter.milliseconds(works, args.repeats)
        ours_mb, peer_mb = (meter.tensor_bytes(work) / 1e6 for work in works)
        rows.append(
            {
                "weighting": problem.module.config.weighting,
                "pass": "forward and backward" if backward else "forward",
                "ms": ours_ms,
                "peer ms": peer_ms,
                "speed-up": peer_ms / ours_ms,
                "MB": ours_mb,
                "peer MB": peer_mb,
                "memory share": ours_mb / peer_mb,
            }
        )
    print_table(rows, title=f"B {args.batch}, S {args.steps}, lmax {args.lmax}, {args.device}")


if __name__ == "__main__":
    main()
