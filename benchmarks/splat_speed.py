"""Time the renderer against gsplat 1.5.3 on a CUDA GPU: ``python benchmarks/splat_speed.py``.

Times are medians of forward plus backward (points, features, opacity and poses) from plain Python, with the cache
flushed before each. gsplat's figures are those of its faster mode for time and its leaner mode for memory.

Autograd hands each backward pass to another thread, which on a virtual machine can take longer than a small render.
So both renderers are timed twice: with torch's defaults, and with autograd kept on the calling thread.
"""

import argparse
from collections.abc import Callable
from statistics import geometric_mean, median

import torch
from measuring import Meter
from splat_scenes import VARIANTS, WORKLOADS, Shape, gsplat_job, room, vin_job
from triton.testing import do_bench


def milliseconds(*steps: Callable[[], object], threaded: bool = True) -> list[float]:
    """The steps take turns, so that a slow spell on the host meets them all."""
    with torch.autograd.set_multithreading_enabled(threaded):
        rounds = [[do_bench(step, warmup=10, rep=80, return_mode="median") for step in steps] for _ in range(3)]
    return [median(times) for times in zip(*rounds, strict=True)]


def peak_mebibytes(step: Callable[[], object]) -> float:
    return Meter("cuda").tensor_bytes(step) / 2**20


def as_graph(step: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def bytes_a_millisecond() -> float:
    source, target = torch.rand(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / milliseconds(lambda: target.copy_(source))[0]


def least_bytes(shape: Shape) -> int:
    """The cloud is read in each pass and its gradient written; the images are written and their gradient read."""
    cloud = shape.worlds * shape.points * (shape.channels + 4)
    return 4 * (3 * cloud + shape.worlds * shape.views * shape.width * shape.height * (2 * shape.channels + 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    settings = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA GPU was found; splat_cpu.py times the CPU")

    bandwidth = bytes_a_millisecond()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copies at {bandwidth / 1e9:.2f} TB/s")
    one = torch.ones((), device="cuda", requires_grad=True)
    idle = [milliseconds(lambda: torch.autograd.grad(one * 2, one), threaded=t)[0] for t in (True, False)]
    print("differentiating one multiplication takes {:.2f} ms, or {:.2f} ms on one thread".format(*idle))
    for variant in settings.variants:
        print(f"\n{variant:10}{'defaults, ms':>24}{'one thread, ms':>24}{'ms':>16}{'MiB':>16}")
        print(
            f"{'':10}"
            + "".join(f"{title:>8}" for title in [*["gsplat", "vin", "ratio"] * 2, "graph", "floor", "gsplat", "vin"])
        )
        ratios = {}
        for name in settings.workloads:
            torch.manual_seed(0)
            scene = VARIANTS[variant](room(WORKLOADS[name]))
            step, peers = vin_job(scene).with_backward(), [gsplat_job(scene, p).with_backward() for p in (True, False)]
            row, ratios[name] = f"{name:10}", []
            for threaded in True, False:
                ours, *theirs = milliseconds(step, *peers, threaded=threaded)
                ratios[name].append(min(theirs) / ours)
                row += f"{min(theirs):8.2f}{ours:8.2f}{min(theirs) / ours:7.1f}x"
            row += f"{milliseconds(as_graph(step))[0]:8.2f}{least_bytes(WORKLOADS[name]) / bandwidth:8.2f}"
            print(f"{row}{min(map(peak_mebibytes, peers)):8.0f}{peak_mebibytes(step):8.0f}", flush=True)
        ratios.pop("single", None)
        means = "".join(f"{geometric_mean(column):23.1f}x" for column in zip(*ratios.values(), strict=True))
        print(f"{'mean':10}{means}   (geometric, without single)")


if __name__ == "__main__":
    main()
