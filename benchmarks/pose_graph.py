"""Time the pose graph beside GTSAM, on g2o files and on a generated walk, from the same start.

Both minimise plain least squares, each scored by its own chi2: GTSAM's takes the logarithm of the error's
transform, which differs a little from g2o's and ours.
"""

import argparse
import math
import resource
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from measuring import Meter
from torch import Tensor

from vin.data.g2o import read_g2o
from vin.exams.report import print_table
from vin.geometry.pose_graph import Edges, chordal_start, optimise_pose_graph
from vin.geometry.yaw_pose import between

Result = TypeVar("Result")


def city_walk(count: int) -> Edges:
    """A random walk on a bounded street grid, closed wherever it comes back to a crossing."""
    generator, side = torch.Generator().manual_seed(0), max(2, round(math.sqrt(count)))
    x = y = heading = 0
    truth, pairs, last_visit = [], [], {}
    for node, turn in enumerate(
        torch.tensor([0, 0, 0, 1, -1])[torch.randint(5, (count,), generator=generator)].tolist()
    ):
        truth.append((heading * math.pi / 2, x, y))
        pairs += [(earlier, node) for earlier in (node - 1, last_visit.get((x, y), -1)) if earlier >= 0]
        last_visit[x, y] = node
        for way in (heading + turn, heading + 1, heading - 1, heading + 2):
            east, north = [(1, 0), (0, 1), (-1, 0), (0, -1)][way % 4]
            if 0 <= x + east < side and 0 <= y + north < side:
                break
        heading, x, y = way, x + east, y + north
    index, sigma = torch.tensor(pairs), torch.tensor([0.005, 0.02, 0.02], dtype=torch.float64)
    measured = between(*torch.tensor(truth, dtype=torch.float64)[index.T])
    measured += sigma * torch.randn(measured.shape, generator=generator, dtype=torch.float64)
    return Edges(index[None], measured[None], torch.diag(sigma**-2).expand(1, len(index), 3, 3))


def timed(run: Callable[[], Result], repeats: int) -> tuple[float, Result]:
    return Meter().milliseconds([run], repeats)[0], run()


def with_gtsam(start: Tensor, edges: Edges, repeats: int) -> tuple[float, float]:
    """The time and chi2 of its better optimiser. Building GTSAM's graph from Python is not timed."""
    import gtsam

    graph, values, order = gtsam.NonlinearFactorGraph(), gtsam.Values(), [1, 2, 0]
    for node, pose in enumerate(start[0][:, order].tolist()):
        values.insert(node, gtsam.Pose2(*pose))
    graph.add(gtsam.PriorFactorPose2(0, values.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-4)))
    for pair, measured, information in zip(*(field[0] for field in edges[:3]), strict=True):
        noise = gtsam.noiseModel.Gaussian.Information(information[order][:, order].numpy())
        graph.add(gtsam.BetweenFactorPose2(*pair.tolist(), gtsam.Pose2(*measured[order].tolist()), noise))
    runs = []
    for optimiser in (gtsam.GaussNewtonOptimizer, gtsam.LevenbergMarquardtOptimizer):
        ms, result = timed(lambda optimiser=optimiser: optimiser(graph, values).optimize(), repeats)
        runs.append((ms, 2 * graph.error(result)))
    lowest = min(chi2 for _, chi2 in runs)
    return min(run for run in runs if run[1] <= 1.001 * lowest)


def compare(name: str, edges: Edges, repeats: int) -> dict:
    count = int(edges.pairs.max()) + 1
    start_ms, start = timed(lambda: chordal_start(edges, count), repeats)
    ms, ours = timed(lambda: optimise_pose_graph(start, edges, kernel=None, tolerance=1e-2), repeats)
    robust_ms, robust = timed(lambda: optimise_pose_graph(start, edges), repeats)
    peer_ms, peer_chi2 = with_gtsam(start, edges, repeats)
    return {
        "graph": name,
        "poses": count,
        "edges": edges.pairs.shape[1],
        "chi2": f"{ours.chi2.sum():.3f}",
        "GTSAM's chi2": f"{peer_chi2:.3f}",
        "start ms": start_ms,
        "ms": ms,
        "GTSAM ms": peer_ms,
        "times GTSAM's speed": peer_ms / ms,
        "ms with defaults": robust_ms,
        "chi2 with defaults": f"{robust.chi2.sum():.3f}",
        "peak MB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of .g2o files")
    parser.add_argument("--poses", type=int, nargs="*", default=[30, 300, 10_000], help="sizes of generated walks")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    files = [] if options.data is None else sorted(options.data.glob("*.g2o"))
    if options.data is not None and not files:
        parser.error(f"{options.data} holds no .g2o file")
    graphs = [(file.stem, read_g2o(file).edges) for file in files] + [("walk", city_walk(n)) for n in options.poses]
    print_table([compare(name, edges, options.repeats) for name, edges in graphs])


if __name__ == "__main__":
    main()
