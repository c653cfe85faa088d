"""The whole memory, forward and backward, on the GPU. Without one, the same comparisons are made on the CPU."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import pytest
import torch
from torch.nn.functional import cosine_similarity

from vin.data import worlds
from vin.memory import RevisitLoss, load_memory

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("kind", ["yard", "laser", "rgbd"])]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# From the documentation of torch.use_deterministic_algorithms.
REFUSED = re.compile("Adaptive(Avg|Max)Pool|GridSampler|Upsample(Linear|Bicubic|Trilinear|.*Aa)|ReflectionPad")


@cache
def walk(kind):
    """On a GPU, long enough to close a loop."""
    frames = 72 if DEVICE == "cuda" else 14
    if kind == "yard":
        return worlds.fresh_yards(2, 0, worlds.YardWalk(steps_per_lap=48, noise=2), stream="validation")[:, :frames]
    if kind == "laser":
        ranges = worlds.LaserRanges(frames, 90, step=(0.3, 0.3), noise=(1, 1), exact_odometry_share=0)
        return worlds.floor_plans(2, 0, ranges, stream="validation")
    return worlds.fresh_rooms(1, 0, worlds.PictureWalk(frames, 32, 24, steps_per_lap=60, noise=1), stream="validation")


def forward(kind, device, dtype=torch.float32, half=False):
    memory, episode = load_memory(f"learned-{kind}").train().to(device, dtype), walk(kind).to(dtype).to(device)
    after = torch.tensor([episode.length // 2, episode.length - 3], device=device).expand(len(episode.depth), -1)
    with torch.autocast(device, torch.bfloat16, enabled=half):
        step, truth = memory(episode.frames(), episode.queries(after, after + 2)), episode[:, after[0] + 2]
        return memory, step, RevisitLoss(episode.kind)(step.view, truth.appearance, truth.depth).total


def train_once(*arguments, **options):
    """The positions, the loss and the gradient, in float64 on the CPU."""
    memory, step, loss = forward(*arguments, **options)
    loss.backward()
    gradient = torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in memory.parameters()])
    return [x.detach().cpu().double() for x in (step.poses.t, loss, gradient)]


@cache
def reference(kind):
    return train_once(kind, "cpu", torch.float64)


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bf16"])
def test_the_memory_tracks_and_learns_as_in_float64_on_the_cpu(kind, half):
    (path, loss, gradient), (true_path, true_loss, true_gradient) = train_once(kind, DEVICE, half=half), reference(kind)
    assert (path - true_path).norm(dim=-1).max() < 0.02
    assert loss.item() == pytest.approx(true_loss.item(), rel=0.1, abs=0.005)
    assert cosine_similarity(gradient, true_gradient, 0) > 0.8


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_in_deterministic_mode_two_passes_agree_to_the_bit(kind):
    with deterministic():
        first, second = (train_once(kind, DEVICE, half=DEVICE == "cuda") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_gradient_needs_nothing_that_deterministic_cuda_refuses(kind):
    """A CPU would let these through."""
    with deterministic():
        waiting, seen = [forward(kind, DEVICE)[2].grad_fn], set()
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= found
        waiting += found
    assert len(seen) > 100 and not {node.name() for node in seen if REFUSED.match(node.name())}


@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU itself shows that")
def test_no_tensor_is_left_on_the_host(kind):
    path, loss = json.loads(subprocess.check_output([sys.executable, __file__, kind]))
    true_path, true_loss, _ = reference(kind)
    assert (torch.tensor(path) - true_path).norm(dim=-1).max() < 0.02
    assert loss == pytest.approx(true_loss.item(), rel=0.1, abs=0.005)


if __name__ == "__main__":
    import second_device

    # Under a dispatch mode the renderer would run as one operator, and so on the host.
    import_module("vin.modules.splat.ops").is_in_torch_dispatch_mode = lambda: False
    with second_device.SecondDevice():
        with pytest.raises(RuntimeError, match="mixed"):
            torch.ones(2, device=second_device.DEVICE) + torch.ones(2)
        print(json.dumps([x.tolist() for x in train_once(sys.argv[1], second_device.DEVICE.type)[:2]]))
