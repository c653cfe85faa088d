"""What a GPU's shortcuts would do, emulated on the CPU: TF32, autocast and the deterministic mode's refusals."""

import configparser
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from vin.data.worlds import PictureWalk, YardWalk, fresh_rooms, fresh_yards
from vin.geometry.solver import full_precision
from vin.memory import RevisitLoss, load_memory
from vin.memory.time_indexed import GruMemory, KeyframeAttention, WindowedTransformer
from vin.memory.time_indexed.tokens import resize
from vin.modules.place_encoder import local_contrast

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "matmul", "linear"}
# From the documentation of torch.use_deterministic_algorithms.
REFUSED = ("adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "grid_sampler_2d_backward", "_aa_backward")


class Tf32(TorchDispatchMode):
    """Rounds the factors of float32 products to 10 bits, whenever a GPU would."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [self.rounded(x) if getattr(x, "dtype", None) == torch.float32 else x for x in args]
        return function(*args, **kwargs or {})

    def rounded(self, values):
        return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.fixture(params=["shared switch", "own switch"])
def tf32(request):
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [backend.fp32_precision for backend in backends]
    if request.param == "shared switch":
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield request.param
    torch.set_float32_matmul_precision("highest")
    for backend, precision in zip(backends, before, strict=True):
        backend.fp32_precision = precision


def test_full_precision_switches_tf32_off_and_back_on(tf32):
    values = torch.rand(8, 8)
    exact = (values.double() @ values.double()).float()
    with Tf32():
        with pytest.raises(ZeroDivisionError), full_precision(values):
            assert_close(values @ values, exact)
            raise ZeroDivisionError
        assert (values @ values - exact).abs().max() > 1e-4
    assert tf32 == "own switch" or torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("tf32", ["shared switch"], indirect=True)
def test_tracking_ignores_tf32(tf32):
    frames = fresh_yards(1, 0, YardWalk(noise=2), stream="validation")[:, :24].frames()
    memory = load_memory("learned-yard")
    with torch.no_grad():
        with full_precision(frames.depth):
            needed = memory(frames).poses.t
        with Tf32():
            assert_close(memory(frames).poses.t, needed, rtol=0, atol=2e-4)


def test_local_contrast_ignores_autocast():
    images = 0.5 + 0.02 * torch.rand(2, 1, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        found = local_contrast(images)
    assert_close(found, local_contrast(images.double()).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rival", [GruMemory, KeyframeAttention, WindowedTransformer])
def test_a_rivals_gradient_needs_nothing_that_deterministic_cuda_refuses(rival):
    walk = fresh_rooms(1, 0, PictureWalk(frames=3, width=30, height=30), stream="validation")
    memory, after = rival(features=4, width=8, layers=1, decoder_widths=(4,)), torch.tensor([[1]])
    walk.appearance.requires_grad_()
    loss = RevisitLoss()(memory(walk.frames(), walk.queries(after, after + 1)).view, walk.appearance[:, 2:]).total
    with Listing() as listing:
        loss.backward()
    assert "convolution_backward" in listing.names and not [name for name in listing.names if name.endswith(REFUSED)]


def test_the_rivals_shrink_by_area():
    image = torch.rand(2, 3, 32, 32)
    assert_close(resize(image, 30, 7), torch.nn.functional.interpolate(image, (30, 7), mode="area"))


def test_the_e3nn_that_scales_its_harmonics_otherwise_is_not_allowed():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    [e3nn] = [Requirement(line) for line in setup["options"]["install_requires"].splitlines() if "e3nn" in line]
    assert "0.5.0" not in e3nn.specifier and "0.5.1" in e3nn.specifier
