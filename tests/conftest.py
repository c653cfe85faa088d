import os
from pathlib import Path

import pytest
import torch
from torch.nn.functional import grid_sample

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic mode needs it


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def lpips():
    from vin.modules.lpips import Lpips, LpipsUnavailable

    try:
        return Lpips()
    except LpipsUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def recording():
    """Maps a name to its path under $VIN_DATA, and skips the test where it is absent."""

    def find(name):
        folder = os.environ.get("VIN_DATA")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"needs {name} in the folder that VIN_DATA names")
        return Path(folder) / name

    return find


@pytest.fixture(scope="session")
def papered_room():
    """Renders the pictures and depth ``[T, ...]`` of a box, 4 x 3 x 5 m around the origin, with a mottled pattern."""
    generator = torch.Generator().manual_seed(0)
    patterns = [torch.rand(1, 3, side, side, side, generator=generator) for side in (12, 36)]

    def render(camera, poses):
        rays = poses[:, None, None].rotate(camera.unproject(torch.ones(camera.height, camera.width)))
        origin = poses.t[:, None, None]
        depth = ((torch.tensor([2, 1.5, 2.5]).copysign(rays) - origin) / rays).amin(-1)
        points = (origin + depth[..., None] * rays)[None] / 2.6
        return sum(grid_sample(x, points, align_corners=False) for x in patterns)[0].transpose(0, 1) / 2, depth

    return render
