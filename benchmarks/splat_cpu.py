"""Time the renderer on the CPU against a plain scatter, and show how it scales: ``python benchmarks/splat_cpu.py``.

Times are the least of several runs of forward plus backward (points, features, opacity and poses).
"""

import argparse
from functools import partial

import torch
from measuring import Meter
from splat_scenes import Job, Room, Shape, room, vin_job
from torch import Tensor

# The GPU workloads with fewer worlds, or fewer points and pixels in proportion.
WORKLOADS = {
    "strips": Shape(32, 12, 2048, 8, 64, 1),
    "train": Shape(2, 8, 32768, 16, 64, 64),
    "latent": Shape(1, 8, 65536, 32, 64, 64),
    "video": Shape(1, 8, 131072, 3, 160, 120),
    "single": Shape(1, 1, 262144, 3, 256, 256),
}


def plain_scatter(points: Tensor, features: Tensor, opacity: Tensor, poses: Tensor, scene: Room) -> Tensor:
    """The same maths for points without a radius, written the direct way. Features, with depth last."""
    width, height, focal = scene.camera.width, scene.camera.height, float(scene.camera.intrinsics[0, 0, 0, 0])
    worlds, views = poses.shape[:2]
    camera = torch.einsum("bqij,bnj->bqni", poses[..., :3, :3], points) + poses[..., None, :3, 3]
    depth = camera[..., 2]
    u = focal * camera[..., 0] / depth.clamp_min(0.05) + width / 2
    v = focal * camera[..., 1] / depth.clamp_min(0.05) + height / 2
    seen = (depth > 0.05) & (u > -1) & (u < width + 1) & (v > -1) & (v < height + 1)
    world, view, point = seen.nonzero(as_tuple=True)
    u, v, depth, solid = (x[:, None, None] for x in (u[seen], v[seen], depth[seen], opacity[world, point]))
    taps = torch.arange(-1, 2)
    column, row = u.floor().long() + taps, v.floor().long() + taps[:, None]
    inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    pixels = worlds * views * height * width
    rest = (1 - 0.5 * ((u - column - 0.5) ** 2 + (v - row - 0.5) ** 2)).clamp_min(0)
    alpha = 0.999 * solid * rest**2
    pixel = ((world * views + view)[:, None, None] * height + row) * width + column
    pixel = torch.where(inside & (alpha > 1e-6), pixel, pixels).flatten()
    key = depth / (2 * alpha).clamp(1e-6, 1) ** 2
    front = depth.new_full((pixels + 1,), 1e30).scatter_reduce(0, pixel, key.flatten(), "amin")
    behind = (depth / front.index_select(0, pixel).view_as(key)).clamp_min(1).log() * 50
    weight = alpha * (-behind).exp() * (behind < 16)
    value = torch.cat([features[world, point], torch.ones_like(depth[:, 0]), depth[:, 0]], -1)
    terms = torch.cat([weight[..., None] * value[:, None, None], (-alpha).log1p()[..., None]], -1)
    total = terms.new_zeros(pixels + 1, terms.shape[-1]).index_add(0, pixel, terms.flatten(0, 2))
    total = total[:pixels].view(worlds, views, height, width, -1)
    scale = -total[..., -1:].expm1() / total[..., -3:-2].clamp_min(5e-7)
    return torch.cat([total[..., :-3], total[..., -2:-1]], -1) * scale


def scatter_job(scene: Room) -> Job:
    points, features, opacity, poses = leaves = tuple(x.detach().requires_grad_() for x in scene[:4])
    return Job(lambda: (plain_scatter(points, features, opacity, poses, scene),), leaves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cpu_time", action="store_true", help="count processor time, for a machine that is busy")
    settings = parser.parse_args()
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    meter = Meter(cpu_time=settings.cpu_time)
    milliseconds = partial(meter.milliseconds, repeats=settings.runs, typical=min)

    print("workload  scatter ms   vin ms   ratio")
    for name, shape in WORKLOADS.items():
        scene = room(shape, "cpu")
        theirs, ours = milliseconds([job(scene).with_backward() for job in (scatter_job, vin_job)])
        print(f"{name:10}{theirs:10.0f}{ours:9.0f}{theirs / ours:7.1f}x", flush=True)

    print("\ngrowth    from       to       time  memory")
    base = Shape(1, 4, 100_000, 8, 64, 64)
    for field, before, after in ("points", 10_000, 100_000), ("points", 100_000, 1_000_000), ("channels", 8, 80):
        steps = [vin_job(room(base._replace(**{field: n}), "cpu")).with_backward() for n in (before, after)]
        (small, large), (lean, full) = milliseconds(steps), map(meter.tensor_bytes, steps)
        print(f"{field:10}{before:<9}{after:<9}{large / small:5.1f}x{full / lean:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
