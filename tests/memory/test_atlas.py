"""Distances along the graph of places, against SciPy's."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse.csgraph import dijkstra

from vin.geometry import PoseTW
from vin.memory.learned.atlas import Atlas


def test_reach_is_exact_nearby_and_never_too_short():
    random, yes = np.random.default_rng(0), torch.ones(1, dtype=torch.bool)
    atlas, lengths = Atlas.empty(torch.zeros(1)), np.zeros((60, 60))
    there_and_back = [*range(60), *range(58, 10, -1)]
    for place in there_and_back:
        previous, pose = atlas.current, PoseTW.from_yaw(torch.zeros(1), torch.tensor([[2.0 * place, 0]]))
        atlas = atlas.visit(pose, yes, atlas.places.mask, 0.5)
        if place == 0:
            continue
        if not atlas.joins(previous).any():
            lengths[place - 1, place] = length = random.uniform(0.3, 2)
            motion = PoseTW.from_yaw(torch.zeros(1), torch.tensor([[length, 0]]))
            atlas = atlas.link(previous, motion, torch.eye(6)[None], yes)
        atlas = atlas.followed(previous)
        reach = atlas.places["reach"][0].numpy()
        true = dijkstra(lengths, directed=False, indices=place)[: len(reach)]
        assert (reach > true - 1e-3).all() and (reach < 1.25 * true + 1e-3).all()
        np.testing.assert_allclose(reach[true < 10], true[true < 10], atol=1e-3)

    lengths[3, 55] = 0.3
    looped = replace(atlas, current=torch.tensor([55])).link(
        torch.tensor([3]), PoseTW.identity(1), torch.eye(6)[None], yes
    )
    np.testing.assert_allclose(looped.surveyed().places["reach"][0], dijkstra(lengths, False, 55), atol=1e-3)
