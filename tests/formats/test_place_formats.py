"""`vin-places` files as released, with the answers of the code that wrote them. They are never remade."""

from pathlib import Path

import pytest
import torch

from vin.modules.aerial.heads import AerialHeads, weigh
from vin.modules.place_images import ImagePlaces
from vin.modules.place_weights import load_place_weights, save_place_weights

V1 = Path(__file__).with_name("places-v1")


@pytest.mark.parametrize("folder", [V1.with_name(f"places-v{n}") for n in (1, 2, 3)], ids=lambda path: path.name)
def test_released_image_weights_give_their_descriptors_and_places_and_survive_saving_again(folder, tmp_path):
    kept = torch.load(folder / "answers.pt")
    save_place_weights(load_place_weights(ImagePlaces(), folder / "images.pt"), tmp_path / "weights.pt")
    for path in (folder / "images.pt", tmp_path):
        model = load_place_weights(ImagePlaces(), path)
        torch.testing.assert_close(model.state_dict(), torch.load(folder / "images.pt")["weights"], rtol=0, atol=0)
        torch.testing.assert_close(model.describe(kept["queries"][:1] / 255), kept["descriptors"], rtol=0, atol=1e-4)
        assert torch.equal(model(kept["queries"] / 255, kept["references"] / 255).best, kept["best"])


def test_released_aerial_heads_give_their_belief():
    kept, heads = torch.load(V1 / "answers.pt"), load_place_weights(AerialHeads(), V1 / "aerial.pt")
    dense = heads.dense(kept["survey"][None, :, 4:52, 8:56], kept["survey"])
    belief = weigh(heads.belief, kept["parts"] | {"dense": dense}, torch.zeros_like(dense))
    torch.testing.assert_close(dense, kept["dense"], rtol=0, atol=1e-3)
    torch.testing.assert_close(belief.log_prob, kept["log_prob"], rtol=0, atol=1e-3)
