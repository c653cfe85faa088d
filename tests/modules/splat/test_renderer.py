"""The interface: arguments, messages and the module."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from vin.geometry import PinholeCamera, PoseTW
from vin.modules.splat import SplatRenderer, splat


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(40, 3)}, "points: got shape [40, 3]; it needs [B, N, 3]"),
        ({"points": torch.zeros(2, 40, 3).long()}, "points: got dtype torch.int64; it needs a floating-point"),
        ({"points": [[0, 0, 1]]}, "points: got list; it needs a tensor [B, N, 3]"),
        ({"features": torch.zeros(2, 3, 40)}, "features: got shape [2, 3, 40]; it needs [2, 40, C]"),
        ({"features": torch.zeros(2, 40, 3).byte()}, "features: got dtype torch.uint8"),
        ({"features": torch.zeros(2, 40, 3, device="meta")}, "features: got a tensor on meta; it needs the device of"),
        ({"camera": torch.eye(3)}, "camera: got Tensor; it needs a PinholeCamera or an AngularCamera"),
        ({"camera": PinholeCamera(torch.eye(3, device="meta"), 4, 4)}, "camera.intrinsics: got a tensor on meta"),
        ({"camera": PinholeCamera(torch.ones(5, 3, 3), 4, 4)}, "intrinsics: got shape [5, 3, 3]"),
        ({"camera": PinholeCamera(torch.eye(3), 1 << 16, 1 << 16)}, "each may be at most 2^29"),
        ({"world_from_camera": PoseTW.identity(2)}, "world_from_camera: got poses of batch shape [2]; it needs [2, Q]"),
        (
            {"world_from_camera": torch.zeros(2, 2, 3, 4)},
            "world_from_camera: got shape [2, 2, 3, 4]; it needs [2, Q, 4,",
        ),
        ({"opacity": torch.zeros(2, 40, 1)}, "opacity: got shape [2, 40, 1]; it needs [2, 40]"),
        ({"opacity": 255}, "opacity: got 255; it needs a finite number from 0 to 1"),
        ({"radius": -0.1}, "radius: got -0.1"),
        ({"softness": 0.0}, "softness: got 0.0; it needs a finite number above 0"),
        ({"softness": torch.ones(2)}, "softness: got shape [2]; it needs []"),
        ({"near": 0}, "near: got 0; it needs a finite number above 0"),
        ({"mask": torch.ones(2, 40)}, "mask: got dtype torch.float32; it needs torch.bool"),
        ({"mask": torch.ones(2, 3, 40).bool()}, "mask: got shape [2, 3, 40]; it needs [2, 2, 40]"),
        ({"lifetime": torch.ones(2, 40, 2)}, "lifetime: got it alone; it needs time [B, Q]"),
        ({"lifetime": torch.ones(2, 40, 2), "time": torch.ones(2)}, "time: got shape [2]; it needs [2, 2]"),
    ],
)
def test_bad_arguments_are_named(change, message, cloud):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        splat(**{**cloud(), **change})


def test_poses_in_every_form_and_numbers_for_tensors(cloud):
    scene = {**cloud(), "opacity": torch.full((2, 40), 0.5), "radius": torch.full((2, 40), 0.125)}
    pose, expected = PoseTW(scene["world_from_camera"]), splat(**scene)
    for form in pose, pose.matrix(), pose.to(torch.float64):
        found = splat(**{**scene, "world_from_camera": form, "opacity": 0.5, "radius": 0.125, "softness": 0.1})
        torch.testing.assert_close(found, expected)
    assert all(image.is_contiguous() for image in expected)


def test_the_module_learns_its_softness(cloud):
    scene = cloud(count=200)
    target, layer = splat(**scene), SplatRenderer(softness=0.3, near=scene.pop("near"), learn_softness=True)
    del scene["softness"]
    optimiser = torch.optim.Rprop(layer.parameters(), 0.2)
    for _ in range(20):
        optimiser.zero_grad()
        (layer(**scene).features - target.features).square().sum().backward()
        optimiser.step()
    assert layer.softness.item() == pytest.approx(0.1, rel=0.03)
    assert not SplatRenderer().state_dict()


def test_the_example_recovers_a_pose():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "recover_pose.py"))
    before, after = example["recover"]()
    assert before == pytest.approx((0.2, 10), abs=1e-3)
    assert after.metres < 0.005 and after.degrees < 0.1
