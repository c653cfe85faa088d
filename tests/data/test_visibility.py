import math
from dataclasses import replace

import pytest
import torch

from vin.data import Episode
from vin.data.visibility import NEVER, last_seen, revisit_mask, search_last_seen
from vin.data.worlds import PictureWalk, fresh_rooms
from vin.geometry import AngularCamera, PoseTW

FRAMES, WIDTH = 48, 8


@pytest.fixture
def spin():
    """A camera in a round room that turns left by one column a frame, and 36 columns a turn."""
    heading = torch.arange(FRAMES)[None] * math.radians(10)
    poses = PoseTW.level_camera(heading, torch.zeros(1, FRAMES, 3))
    depth = torch.full((1, FRAMES, 1, WIDTH), 3.0)
    return Episode(
        "rgb", torch.zeros(1, FRAMES, 3, 1, WIDTH), depth, AngularCamera(math.radians(80), WIDTH), poses, poses
    )


def by_counting(after, target, frames):
    shows = lambda frame, column: (frame - target + column) % 36 < WIDTH  # noqa: E731
    return [max((s for s in frames if s <= after and shows(s, j)), default=NEVER) for j in range(WIDTH)]


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("pairs", [30, 2**18])
def test_last_seen_agrees_with_counting_columns(spin, stride, pairs, monkeypatch):
    monkeypatch.setattr("vin.data.visibility._PAIRS_ON_CPU", pairs)
    after, target = [5, 36, 20], [9, 46, 32]
    found = last_seen(spin, torch.tensor([after]), torch.tensor([target]), stride)
    expected = [by_counting(t, k, range(0, FRAMES, stride)) for t, k in zip(after, target, strict=True)]
    assert found[0, :, 0].tolist() == expected


def test_hidden_masked_and_empty_pixels_are_not_seen(spin):
    depth = spin.depth.clone()
    depth[0, 5], depth[0, 3], depth[0, 6, 0, 7] = 1.0, 3.08, torch.nan
    changed = replace(spin, depth=depth, mask=torch.arange(FRAMES)[None] != 4)
    found = last_seen(changed, torch.tensor([[5]]), torch.tensor([[6]]))
    assert found.flatten().tolist() == [NEVER] * 3 + [3] * 4 + [NEVER]


def test_a_revisit_was_seen_but_not_within_the_window(spin):
    after, target = torch.tensor([[36]]), torch.tensor([[46]])
    assert by_counting(36, 46, range(FRAMES)) == list(range(17, 9, -1))
    assert revisit_mask(spin, after, target, window=21).flatten().tolist() == [False] * 2 + [True] * 6


@pytest.mark.parametrize("pairs", [500, 2**18])
def test_the_search_finds_what_looking_at_every_frame_does(spin, pairs, monkeypatch):
    monkeypatch.setattr("vin.data.visibility._PAIRS_ON_CPU", pairs)
    rooms = fresh_rooms(1, 0, PictureWalk(FRAMES, 16, 12, steps_per_lap=30), stream="validation")
    after, target = torch.tensor([[0, 5, 25, 40]]), torch.tensor([[1, 20, 31, 46]])
    for walk in (spin, rooms, replace(rooms, mask=torch.arange(FRAMES)[None] % 3 > 0)):
        found = [search_last_seen(walk, t, k) for t, k in zip(after[0].tolist(), target[0].tolist(), strict=True)]
        expected = last_seen(walk, after, target)[0]
        assert torch.equal(torch.stack(found), expected) and len(expected.unique()) > 5
