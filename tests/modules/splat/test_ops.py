"""The renderer among torch's tools."""

import subprocess
import sys

import pytest
import torch

from vin.geometry import PinholeCamera, PoseTW
from vin.modules.splat import SplatRenderer, splat
from vin.modules.splat.arguments import checked_scene

pytestmark = pytest.mark.cuda

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def moved(scene, device):
    return {name: value.to(device) if hasattr(value, "to") else value for name, value in scene.items()}


@pytest.mark.parametrize("name", ["splat", "splat_twin"])
def test_opcheck(name, use_kernels, cloud, device):
    scene = moved(cloud("pyramid" if GPU else "row", worlds=1, views=1, count=6), device)
    for field in "points", "features", "opacity", "radius", "world_from_camera", "softness":
        scene[field].requires_grad_()
    fields = tuple(checked_scene(**scene, mask=None, lifetime=None, time=None))
    report = torch.library.opcheck(getattr(torch.ops.vin, name), fields, atol=1e-3, rtol=1e-3)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("camera", "kernels"), [("pyramid", False), ("strip", True)])
def test_compiles_whole_for_any_number_of_points(camera, kernels, request, cloud, results, agree, device):
    if kernels:
        request.getfixturevalue("use_kernels")
    renderer = SplatRenderer().to(device)
    compiled = torch.compile(renderer, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    for count in 20, 31:
        scene = {**cloud(camera, 1, 2, count), "mask": torch.rand(1, count) < 0.8, "softness": 0.1}
        agree(results(compiled, moved(scene, device)), results(renderer, moved(scene, device)))


def test_shapes_on_the_meta_device(cloud):
    out = splat(**moved(cloud(channels=5), "meta"))
    assert (out.features.shape, out.depth.shape) == ((2, 2, 5, 8, 11), (2, 2, 8, 11))


def test_checkpointing_and_edits_in_place(render, cloud, results, agree):
    def checkpointed(**scene):
        out = torch.utils.checkpoint.checkpoint(render, use_reentrant=False, preserve_rng_state=False, **scene)
        return out._replace(features=out.features.mul_(2).div_(2))

    scene = cloud("strip", worlds=1, views=1, radius=0)
    agree(results(checkpointed, scene), results(splat, scene))


def test_a_second_derivative_is_refused(render, cloud):
    scene = cloud("strip", worlds=1, views=1, radius=0)
    points = scene["points"].requires_grad_()
    (slope,) = torch.autograd.grad(render(**scene).features.square().sum(), points, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_works_without_triton():
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch; from vin.geometry import *; from vin.modules import splat\n"
        f"torch.set_default_device('{'cuda' if GPU else 'cpu'}')\n"
        "point = torch.tensor([[[0, 0, 2.0]]])\n"
        "print(round(splat(point, point, AngularCamera(1.0, 1), PoseTW.identity(1, 1)).depth.item(), 2))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "2.0\n"


def training_step(cloud):
    scene = moved({**cloud("pyramid", count=3000), "mask": torch.rand(2, 3000) < 0.9}, "cuda")
    scene.update(lifetime=torch.tensor([0.0, 9]).cuda().expand(2, 3000, 2), time=torch.ones(2, 2).cuda(), softness=0.1)
    leaves = [scene[name].requires_grad_() for name in ("points", "features", "world_from_camera")]

    def step():
        out = splat(**scene)
        return out.features.detach(), *torch.autograd.grad(out.features.square().sum() + out.depth.sum(), leaves)

    return scene, step


@needs_gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_waits_for_the_host(deterministic, cloud):
    _, step = training_step(cloud)
    torch.use_deterministic_algorithms(deterministic)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.use_deterministic_algorithms(False)
    assert all(value.any() for value in found)


@needs_gpu
def test_a_cuda_graph_replays_on_new_values(cloud, agree):
    scene, step = training_step(cloud)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    scene["points"].data.mul_(1.3)
    graph.replay()
    agree(dict(enumerate(captured)), dict(enumerate(step())))


@needs_gpu
def test_more_views_than_a_grid_axis_holds():
    points, camera = torch.tensor([[[0, 0, 2.0]]]).cuda(), PinholeCamera.from_fov(1.0, 1, 1).to("cuda")
    depth = splat(points, points, camera, PoseTW.identity(1, 70_000, device="cuda")).depth
    torch.testing.assert_close(depth, torch.full_like(depth, 2.0), rtol=2e-4, atol=0)
