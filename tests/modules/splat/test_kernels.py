"""The kernels against the twin: on a GPU if there is one, else in Triton's interpreter."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vin.geometry import PinholeCamera, PoseTW
from vin.modules.splat import splat

pytestmark = pytest.mark.cuda

GPU = torch.cuda.is_available()
pytest.importorskip("triton")


def in_float64(points, **scene):
    return splat(points.double(), **scene)


@pytest.mark.parametrize("seed", range(20 if GPU else 10))
def test_random_scenes(seed, by_kernels, cloud, results, agree):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    camera = ["pinhole", "pyramid", "row", "strip", "circle"][seed % 5]
    worlds, views = choose([(1, 1), (2, 1), (1, 2)])
    scene = cloud(camera, worlds, views, choose([1, 17, 60]), choose([1, 3, 8, 18]), radius=0.4 * (seed // 5 % 2))
    scene["opacity"] = choose([1.0, 0.3, 1.4 * scene["opacity"] - 0.2])
    scene["softness"] = choose([0.02, scene["softness"]])
    if choose([False, True]):
        scene["world_from_camera"] = PoseTW(scene["world_from_camera"]).matrix()
    if isinstance(lens := scene["camera"], PinholeCamera) and choose([False, True]):
        scene["camera"] = PinholeCamera(
            lens.intrinsics * (1 + torch.rand(worlds, views, 1, 1) / 9), lens.width, lens.height
        )
    agree(results(by_kernels, scene), results(in_float64, scene))


@pytest.mark.parametrize("only", ["features", "world_from_camera", "radius", "softness"])
def test_one_gradient_at_a_time(only, by_kernels, cloud, results, agree):
    scene = cloud("strip", worlds=1, views=1)
    agree(results(by_kernels, scene, [only]), results(in_float64, scene, [only]))


@pytest.mark.parametrize("output", ["features", "depth", "coverage"])
def test_one_output_at_a_time(output, by_kernels, cloud):
    scene = cloud("strip", worlds=1, views=1, radius=0)
    points = scene["points"].requires_grad_()
    found, expected = (torch.autograd.grad(getattr(f(**scene), output).sum(), points) for f in (by_kernels, splat))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


def test_work_split_every_way(by_kernels, cloud, results, agree, monkeypatch):
    """Several chunks, programs to a chunk, groups of channels, and buffers that kernels clear."""
    from vin.modules.splat import model, ops
    from vin.modules.splat.kernels import launch

    warps = {"cull_warps": 1, "front_warps": 1, "scatter_warps": 2, "gather_warps": 1, "image_block": 64}
    monkeypatch.setattr(launch, "TUNING", launch.TUNING._replace(programs=4, **warps))
    for module in model, ops, launch:
        monkeypatch.setattr(module, "view_copies", lambda scene: 2)
    scene = cloud("row", worlds=1, views=1, count=1100, channels=68, radius=0)
    scene["camera"], scene["mask"] = scene["camera"].resized(128, 1), (torch.arange(1100) % 130 == 10)[None]
    agree(results(by_kernels, scene), results(in_float64, scene))


def test_deterministic_mode_gives_the_same_bits_in_any_order_of_points(by_kernels, cloud, results, agree):
    scene = cloud("pyramid" if GPU else "strip", worlds=1, views=1, count=200_000 if GPU else 200, radius=0.05)
    order = torch.randperm(scene["points"].shape[1])
    shuffled = {name: scene[name][:, order] for name in ("points", "features", "opacity", "radius")}
    torch.use_deterministic_algorithms(True)
    try:
        first, second, reordered = (results(by_kernels, x) for x in (scene, scene, {**scene, **shuffled}))
    finally:
        torch.use_deterministic_algorithms(False)
    agree(second, first, 0)
    assert torch.equal(reordered["features"], first["features"])
    agree(first, results(by_kernels, scene))


@pytest.mark.skipif(not GPU, reason="the interpreter compiles nothing")
def test_compiled_kernels_are_reused_only_where_they_fit(use_kernels, cloud, results, agree):
    from vin.modules.splat.kernels import launcher

    scenes = []
    for worlds, views, count, skip in (2, 16, 32, 0), (1, 1, 1, 0), (3, 5, 2049, 0), (3, 5, 33, 1):
        scene = cloud("pyramid", worlds, views, count, channels=4)
        scene = {name: value.to("cuda") if hasattr(value, "to") else value for name, value in scene.items()}
        misaligned = torch.nn.functional.pad(scene["features"].flatten(), (skip, 0))[skip:].view(worlds, count, 4)
        scenes.append({**scene, "features": misaligned})
    for scene, reused in [(scene, results(splat, scene)) for scene in scenes]:
        launcher._chosen_for.cache_clear()
        agree(reused, results(splat, scene))


@pytest.mark.parametrize(("capability", "options"), [(80, ["--all"]), (90, [])])
def test_every_kernel_compiles(capability, options):
    command = [sys.executable, str(Path(__file__).with_name("compile_kernels.py")), str(capability), *options]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    names = {"cull", "find_front", "scatter", "resolve", "resolve_backward", "gather", "gather_front"}
    assert {row["name"] for row in rows if row["bytes"]} == names
    vectorised = {row["name"] for row in rows if row["vector_atomics"]}
    assert vectorised == ({"scatter", "gather", "gather_front"} if capability == 90 else set())
