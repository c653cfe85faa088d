import tarfile

import pytest
import torch
from torch.nn.functional import interpolate, normalize, pad

from vin.data.image_folders import read_traversals
from vin.errors import InputError
from vin.modules.aerial.heads import AerialHeads
from vin.modules.place_encoder import ImageEncoder, local_mean, nudges, warp
from vin.modules.place_images import ImagePlaces, match_mutually, match_regions
from vin.modules.place_weights import load_place_weights, save_place_weights


def test_regions_match_a_plain_search():
    query, reference = normalize(torch.randn(2, 1, 5, 4, 6), dim=2)
    padded = pad(reference, (5, 5, 2, 2))
    products = [(query * padded[..., y : y + 4, x : x + 6]).sum(1) for y in range(5) for x in range(11)]
    expected = torch.nn.functional.avg_pool2d(torch.stack(products), 2).amax(0).mean()
    torch.testing.assert_close(match_regions(query, reference, 2)[0, 0], expected)


def test_shifted_and_dimmed_pictures_are_recognised_and_black_ones_are_harmless():
    scenes = interpolate(torch.rand(30, 1, 10, 20), (32, 76), mode="bicubic").clamp(0, 1)
    queries = torch.cat([0.5 * scenes[:4, ..., 12:], torch.zeros(1, 1, 32, 64)])
    belief = load_place_weights(ImagePlaces(), "learned-places-images")(queries, scenes[..., :64])
    assert belief.best[:4].tolist() == [0, 1, 2, 3]
    torch.testing.assert_close(belief.prob.sum(1), torch.ones(5))


def test_the_local_mean_is_that_of_pooling():
    images = torch.rand(2, 1, 16, 32)
    for size in (5, 17):
        expected = torch.nn.functional.avg_pool2d(images, size, 1, size // 2, count_include_pad=False)
        torch.testing.assert_close(local_mean(images, size), expected)


def test_every_descriptor_matches_its_copy_moved_sideways_but_not_moved_down():
    query = normalize(torch.randn(4, 6, 16), dim=-1)
    shares = match_mutually(query, torch.stack([query.roll(2, 1), query.roll(2, 0)]))
    assert shares.tolist() == pytest.approx([1, 0], abs=1e-3)


def test_nudges_are_in_pixels():
    images = torch.rand(1, 1, 16, 32)
    moved = warp(images, nudges(torch.tensor([[3.0, -2, 0]]), 16, 32))
    torch.testing.assert_close(moved[..., 2:, :-3], images[..., :-2, 3:], rtol=0, atol=1e-4)
    assert nudges(torch.tensor([[0.0, 0, 4]]), 16, 32)[0].diag().tolist() == [1.25, 1.25, 1]


def test_queries_are_aligned_by_the_offset_that_is_stored_with_the_weights(tmp_path):
    model, scenes = load_place_weights(ImagePlaces(), "learned-places-images"), torch.rand(6, 1, 16, 64)
    model.encoder.offset.copy_(torch.tensor([5, 0, 0]))
    save_place_weights(model, tmp_path / "weights.pt")
    model = load_place_weights(ImagePlaces(), tmp_path)
    assert model.compare(scenes.roll(5, 3), scenes).diagonal().min() > 0.7
    assert model.compare(scenes, scenes).diagonal().max() < 0.3


def test_a_wide_encoder_needs_small_cells():
    with pytest.raises(InputError, match="cell: got 4"):
        ImageEncoder(4, wide=True)


def test_no_query_changes_the_belief_of_another_and_the_order_of_references_means_nothing():
    model = load_place_weights(ImagePlaces(), "learned-places-images")
    scenes = interpolate(torch.rand(300, 1, 6, 6), (16, 16), mode="bicubic").clamp(0, 1)  # more than one part
    queries, order = scenes[[3, 280, 299]] ** 2, torch.randperm(300)
    together = model(queries, scenes)
    assert together.best.tolist() == [3, 280, 299]
    alone = model(queries[1:2], scenes[order])
    torch.testing.assert_close(alone.log_prob[0, :-1], together.log_prob[1, order], rtol=0.02, atol=0.02)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_tiny_store_knows_its_own_places(count):
    scenes = interpolate(torch.rand(count, 1, 10, 20), (32, 64), mode="bicubic").clamp(0, 1)
    belief = load_place_weights(ImagePlaces(), "learned-places-images")(0.7 * scenes, scenes)
    assert belief.best.tolist() == list(range(count))


def test_weights_come_back_and_the_wrong_kind_is_named(tmp_path):
    model = AerialHeads()
    save_place_weights(model, tmp_path / "weights.pt")
    assert torch.equal(load_place_weights(AerialHeads(), tmp_path).dense.project.weight, model.dense.project.weight)
    with pytest.raises(InputError, match="AerialHeads"):
        load_place_weights(ImagePlaces(), tmp_path)
    with pytest.raises(InputError, match="learned-places"):
        load_place_weights(ImagePlaces(), "no-such-name")


def test_nordland_in_winter(recording, tmp_path):
    with tarfile.open(recording("vpr_nordland") / "nordland_64x32.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    images = read_traversals(tmp_path / "summer", tmp_path / "winter", slice(-626, None))
    belief = load_place_weights(ImagePlaces(), "learned-places-images")(images.queries[::3], images.references)
    assert (belief.log_prob[:, :-1].argmax(1) == images.truth[::3]).float().mean() >= 0.61
