import pytest
import torch

from vin.geometry import AngularCamera, PinholeCamera, rigid
from vin.modules.cells import merge, moment_rotations, view_harmonics
from vin.modules.flying_pixels import land_flying_pixels
from vin.modules.surface import estimate_surface, guess_missing, relative_noise
from vin.modules.surface_head import SurfaceHead
from vin.modules.table import Table
from vin.modules.unet import UNet, fill_holes

DOUBLE = {"dtype": torch.float64}


def plane(camera, normal, distance=3.0):
    rays = camera.unproject(torch.ones(1, 1, camera.height, camera.width, **DOUBLE))
    return -distance / (rays @ normal)


@pytest.mark.parametrize("camera", [AngularCamera(1.0, 40), PinholeCamera.from_fov(1.0, 20, 16).to(torch.float64)])
def test_a_plane_has_its_normal_everywhere(camera):
    normal = torch.nn.functional.normalize(torch.tensor([0.5, 0.3 * (camera.height > 1), -1.0], **DOUBLE), dim=0)
    surface = estimate_surface(plane(camera.expand(1, 1), normal), camera.expand(1, 1))
    torch.testing.assert_close(surface.normal, normal.expand_as(surface.normal), atol=1e-3, rtol=0)
    assert surface.curvature.abs().max() < 0.02


def test_a_post_has_its_normal_and_curvature_up_to_its_outline():
    camera, centre = AngularCamera(1.0, 64), torch.tensor([0.1, 0.0, 3.0], **DOUBLE)
    rays = camera.unproject(torch.ones(1, 1, 1, 64, **DOUBLE))
    along = rays @ centre
    hit = along - (along**2 - centre.square().sum() + 0.25**2).sqrt()
    on_post = hit.isfinite()
    surface = estimate_surface(hit.where(on_post, 8 / rays[..., 2]), camera)
    outward = (rays * hit[..., None] - centre) / 0.25
    torch.testing.assert_close(surface.normal[on_post], outward[on_post], atol=5e-3, rtol=0)
    torch.testing.assert_close(surface.curvature[on_post], torch.full_like(hit[on_post], 4.0), atol=0.1, rtol=0)


def test_a_lone_pixel_is_not_trusted():
    depth = torch.full((1, 1, 1, 32), 6.0, **DOUBLE) / (torch.arange(32) - 15.5).div(32).cos()
    depth[..., 0] = 2.0
    noise = estimate_surface(depth, AngularCamera(1.0, 32)).noise.flatten()
    assert noise[0] > 10 * noise[16]


def test_noise_is_measured_from_one_frame():
    camera = PinholeCamera.from_fov(1.0, 64, 64).to(torch.float64).expand(1, 1)
    depth = plane(camera, torch.tensor([0.4, 0.0, -1.0], **DOUBLE))
    assert relative_noise(depth * (1 + 0.01 * torch.randn_like(depth)), camera).item() == pytest.approx(0.01, rel=0.1)


def test_missing_depth_is_guessed_from_around_it_and_marked_as_noisy():
    depth = torch.full((1, 1, 16, 16), 2.0)
    depth[..., 4:12, 4:12] = 0
    guessed = guess_missing(estimate_surface(depth, PinholeCamera.from_fov(1.0, 16, 16).expand(1, 1)))
    torch.testing.assert_close(guessed.depth, torch.full_like(depth, 2.0))
    assert guessed.noise[depth == 0].min() > 10 * guessed.noise[depth > 0].max()


@pytest.mark.parametrize("lmax", [0, 1, 2, 3])
def test_moments_turn_as_their_directions_do(lmax):
    directions, rotation = torch.randn(20, 3, **DOUBLE), rigid.exp(torch.randn(3, **DOUBLE))
    before, after = (view_harmonics(x, lmax)[:, 1:] for x in (directions, directions @ rotation.T))
    torch.testing.assert_close(before @ moment_rotations(rotation, lmax), after)


def test_merging_averages_a_voxel_but_not_two_faces_or_foreign_cells():
    ones = torch.ones(1, 4)
    columns = {
        "owner": torch.tensor([[3, 1, 2, 0]]),
        "position": torch.tensor([[[0.0, 0, 0], [0.02, 0, 0], [0, 0.01, 0], [0, 0, 0.01]]]),
        "normal": torch.tensor([[[0.0, 1, 0], [0, 1, 0], [0, -1, 0], [0, 1, 0]]]),
        "features": torch.tensor([[[1.0], [4.0], [7.0], [9.0]]]),
        "weight": torch.tensor([[2.0, 1, 1, 1]]),
        "precision": torch.tensor([[1.0, 3, 1, 1]]),
    }
    columns |= {"curvature": ones[..., None], "moments": ones[..., None], "size": ones * 0.05, "free": ones * 0}
    merged = merge(Table(columns, ones.bool()), 0.05, torch.tensor([[True, True, True, False]]))
    order = merged["features"][0, :, 0].argsort()
    assert merged["features"][0, order, 0].tolist() == [2, 7, 9]
    assert merged["owner"][0, order].tolist() == [1, 2, 0]
    assert merged["position"][0, order[0], 0].item() == pytest.approx(0.015)


def test_holes_are_filled_within_the_range_of_what_is_known():
    image, coverage = 2 + torch.rand(1, 2, 13, 21), (torch.rand(1, 1, 13, 21) < 0.1).float()
    filled = fill_holes(image * coverage, coverage)
    torch.testing.assert_close(filled * coverage, image * coverage)
    assert filled.min() >= 2 - 1e-5 and filled.max() <= 3 + 1e-5


def test_a_correcting_network_still_learns_after_being_silenced():
    net, image = UNet(2, 1, (8, 8), corrects=True), torch.randn(4, 2, 8, 8)
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for target in [torch.zeros(4, 1, 8, 8)] * 30 + [image[:, :1]] * 60:
        loss = (net(image) - target).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.1


def test_flying_pixels_land_on_their_own_surface_and_a_clean_thin_pole_is_kept():
    camera, clean = PinholeCamera.from_fov(1.0, 24, 16), torch.full((1, 1, 16, 24), 4.0)
    clean[..., :8], clean[..., 18] = 2.0, 1.0
    assert torch.equal(land_flying_pixels(clean, camera), clean)

    flown = clean.clone()
    flown[..., 7] += torch.tensor([0.3, 0.9, 0.5, 1.0]).repeat(4)
    flown[..., 8] -= torch.tensor([0.9, 0.2, 0.7, 0.3]).repeat(4)
    torch.testing.assert_close(land_flying_pixels(flown, camera)[..., :18], clean[..., :18])


def test_the_surface_head_leaves_a_clean_frame_alone_beside_a_noisy_one():
    camera = AngularCamera(1.0, 40)
    depth = plane(camera, torch.tensor([0.0, 0.0, -1.0], **DOUBLE)).repeat(1, 2, 1, 1)
    depth[:, 1] *= 1 + 0.01 * torch.randn(40, **DOUBLE)
    found = estimate_surface(depth, camera)
    mended = SurfaceHead(0, [8, 8]).double()(found, depth.new_zeros(1, 2, 0, 1, 40), camera)
    for before, after in zip(found, mended, strict=True):
        torch.testing.assert_close(after[:, 0], before[:, 0], atol=1e-12, rtol=0)
    assert (mended.normal - found.normal)[:, 1].abs().max() > 1e-4
    assert not mended.normal[..., 1].any()
