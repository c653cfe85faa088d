import itertools

import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate

from vin.geometry import PinholeCamera, PoseTW, rigid
from vin.modules.filters import box, resize
from vin.modules.stereo import Estimate, Views, aggregation, choose_sources, fuse, sweep

CAMERA = PinholeCamera.from_fov(1.2, 64, 48)
TYPICAL = torch.tensor([0.4])
AROUND = [(0, 0, 0), (0.25, 0, 0), (-0.25, 0, 0.05), (0, 0.2, 0), (0, -0.2, -0.1)]


def views_at(positions, turns=(0, 0.5, 0)):
    position = torch.tensor(positions).float()
    poses = PoseTW.from_Rt(rigid.exp(torch.tensor(turns).float().expand_as(position)), position)
    return Views(CAMERA.expand(1, len(position)), poses[None])


def swept(pictures, views, **options):
    count = len(pictures)
    useful = torch.ones(1, count - 1, dtype=torch.bool)
    return sweep(pictures, torch.arange(count)[None], views, useful, TYPICAL, **options)


def close(found, depth):
    return ((found.inverse_depth * depth - 1).abs() < 0.05).float().mean()


@pytest.mark.parametrize("fault", ["none", "exposure", "roll", "latents"])
def test_a_sweep_finds_the_walls(papered_room, fault):
    views = views_at(AROUND, [(0, 0.5, 0)] + [(0, 0.5, 0.7 * (fault == "roll"))] * 4)
    pictures, depth = papered_room(CAMERA, views.pose[0])
    if fault == "exposure":
        pictures = pictures * torch.tensor([1, 0.5, 1.4, 0.7, 0.6])[:, None, None, None]
    if fault == "latents":  # whose mean shows nothing
        pictures = 30 * torch.cat([pictures, -pictures], 1)
    found = swept(pictures, views)
    assert close(found, depth[0]) > 0.8
    assert 0.3 < found.evidence.median() <= found.evidence.max() <= 1


def test_a_turn_or_a_bare_wall_gives_no_evidence(papered_room):
    turning = views_at([(0, 0, 0)] * 3, [(0, 0, 0), (0, 0.1, 0), (0.1, 0, 0)])
    assert swept(papered_room(CAMERA, turning.pose[0])[0], turning).evidence.max() == 0
    assert swept(torch.full((5, 3, 48, 64), 0.5), views_at(AROUND)).evidence.max() < 0.01


def test_known_depth_is_continued_over_a_bare_wall():
    known = Estimate(torch.full((1, 48, 64), 0.7), torch.ones(1, 48, 64))
    known.evidence[:, 10:30, 10:40] = known.inverse_depth[:, 10:30, 10:40] = 0
    assert close(swept(torch.full((5, 3, 48, 64), 0.5), views_at(AROUND), known=known), 1 / 0.7) == 1


def test_aggregation_matches_a_search_over_all_paths():
    cost = 3 * torch.rand(1, 4, 1, 4)

    def best(line, plane):
        def total(path):
            steps = [abs(a - b) for a, b in itertools.pairwise(path)]
            moves = sum(aggregation.STEP * (step > 0) + aggregation._JUMP * (step > 1) for step in steps)
            return moves + sum(line[d, i] for i, d in enumerate(path))

        return min(total((*start, plane)) for start in itertools.product(range(4), repeat=line.shape[1] - 1))

    row = cost[0, :, 0]
    paths = torch.tensor([best(row[:, :3], d) + best(row[:, 2:].flip(1), d) + 2 * row[d, 2] for d in range(4)]) / 4
    found = aggregation.aggregate(cost, torch.zeros(1, 1, 1, 4))[0, :, 0, 2]
    torch.testing.assert_close(found - found.min(), paths - paths.min())


def test_sources_are_chosen_for_parallax_and_from_both_sides():
    positions = [(0, 0, 0), (0.01, 0, 0), (0.25, 0, 0), (0.26, 0, 0), (-0.2, 0, 0), (0, 0.25, 0), (0, -0.25, 0)]
    views = views_at(positions, [(0, 0, 0)] * 5 + [(0, 3, 0), (0, 0, 0)])
    prior = torch.tensor([[1.0] * 6 + [0]])
    index, useful = choose_sources(views[:, 0], views, TYPICAL, prior, 6)
    assert set(index[0, :2].tolist()) in ({2, 4}, {3, 4})
    assert not {0, 5, 6} & set(index[useful].tolist())


def test_views_that_agree_outvote_one_that_does_not(papered_room):
    views = views_at(AROUND)
    depth = papered_room(CAMERA, views.pose[0])[1][None]
    voters = Estimate(1 / depth[:, 1:], torch.full_like(depth[:, 1:], 0.5))
    agreed = fuse(views[:, 0], views[:, 1:], voters, TYPICAL)
    voters.inverse_depth[:, 0] *= 1.5
    disputed = fuse(views[:, 0], views[:, 1:], voters, TYPICAL)
    assert close(agreed, depth[:, 0]) > 0.98 and close(disputed, depth[:, 0]) > 0.9
    assert disputed.evidence.median() < 0.7 * agreed.evidence.median()
    silent = fuse(views[:, 0], views[:, 1:], voters._replace(evidence=0 * voters.evidence), TYPICAL)
    assert (silent.inverse_depth == TYPICAL).all() and (silent.evidence == 0).all()


def test_the_filters_match_torch():
    images = torch.rand(2, 3, 11, 14)
    torch.testing.assert_close(box(images, 5), avg_pool2d(images, 5, 1, 2, count_include_pad=False))
    for size in [(5, 6), (20, 31)]:
        torch.testing.assert_close(resize(images, size), interpolate(images, size, mode="bilinear", antialias=True))
