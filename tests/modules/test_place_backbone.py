import json
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from vin.cli import main
from vin.errors import InputError
from vin.modules.place_backbone import Backbone
from vin.modules.place_images import ImagePlaces
from vin.modules.place_weights import load_place_weights, save_place_weights


def tiny_dinov2(folder, seed=0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=16, patch_size=4, initializer_range=0.2
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture
def network(tmp_path):
    return tiny_dinov2(tmp_path / "network")


def scenes(count):
    return interpolate(torch.rand(count, 1, 8, 16), (16, 32), mode="bicubic").clamp(0, 1)


def test_a_missing_extra_is_named_and_nothing_is_written(monkeypatch, tmp_path, capsys):
    import_module("lightning")  # it too imports transformers, if that is installed
    monkeypatch.setitem(sys.modules, "transformers", None)
    folder, out = str(tmp_path), ["--out", str(tmp_path / "out")]
    examine = ["eval", "places", "--reference", folder, "--query", folder, "--backbone", folder]
    train = [
        "train",
        "--config",
        "places-images",
        *(f"--images.{x}={folder}" for x in ("reference", "query", "backbone")),
    ]
    for command in (examine, train):
        assert main([*command, *out]) == 1
        assert "vin-memory[backbone]" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_fitting_finds_the_direction_that_tells_places_and_not_seasons_or_positions(network):
    backbone = Backbone(network)
    backbone.projection = torch.zeros(3, 1)
    backbone.tokens = lambda images: images.view(len(images), -1, 16)[..., :3]
    tokens = torch.randn(2, 41, 32, 16)  # channel 0 changes with every visit
    tokens[..., 1] = torch.randn(41, 32) + 0.1 * tokens[..., 1]  # the place
    tokens[..., 2] = 9 * torch.randn(32)  # the position
    tokens[:, 40, :, 1] = 99 * torch.randn(2, 32)  # a pair that has no weight
    backbone.fit(*tokens.view(2, 41, 1, 16, 32), (torch.arange(41) < 40).float())
    assert backbone.projection[1].abs() > 0.99 * backbone.projection.norm()


def test_the_backbone_counts_and_no_query_changes_the_score_of_another(network):
    model, stored = ImagePlaces(backbone=Backbone(network)).eval(), scenes(12)
    model.backbone.fit(stored, stored, torch.ones(12))  # visits that do not differ at all
    queries = torch.cat([0.6 * stored[:10], torch.zeros(1, 1, 16, 32)])
    scores = model.compare(queries, stored)
    assert scores.isfinite().all() and scores[:10].argmax(1).tolist() == list(range(10))
    torch.testing.assert_close(model.compare(queries[9:10], stored), scores[9:10], rtol=0, atol=1e-4)
    model.backbone = None
    assert (model.compare(queries, stored) - scores).abs().max() > 0.01


def test_weights_hold_the_projection_alone_and_fit_only_their_network(network, tmp_path):
    model, stored, path = ImagePlaces(backbone=Backbone(network)).eval(), scenes(9), tmp_path / "weights.pt"
    model.backbone.fit(stored, stored**2, torch.ones(9))
    save_place_weights(model, path)
    assert torch.load(path)["weights"].keys() == ImagePlaces().state_dict().keys()
    again = load_place_weights(ImagePlaces(backbone=Backbone(network.rename(tmp_path / "moved"))), path)
    assert torch.equal(again.compare(stored**2, stored), model.compare(stored**2, stored))

    other = ImagePlaces(backbone=Backbone(tiny_dinov2(tmp_path / "other", seed=1)))
    for name in (path, "learned-places-images"):
        with pytest.raises(InputError, match="another backbone"):
            load_place_weights(other, name)
    save_place_weights(load_place_weights(ImagePlaces(), path), path)
    with pytest.raises(InputError, match="without a backbone"):
        load_place_weights(again, path)


@pytest.mark.parametrize(("change", "named"), [({"model_type": "vit"}, "vit"), ({"num_hidden_layers": 6}, "lacks")])
def test_another_kind_of_model_or_a_partial_one_is_refused(network, change, named):
    config = json.loads((network / "config.json").read_text())
    config = {name: x for name, x in config.items() if name not in ("out_features", "out_indices", "stage_names")}
    (network / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=f"cannot be loaded \\(it .*{named}"):
        Backbone(network)


def test_damaged_or_pickled_weights_are_refused(network):
    torch.save(Backbone(network).network.state_dict(), network / "pytorch_model.bin")
    (network / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot be loaded"):
        Backbone(network)
    (network / "model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot be loaded"):
        Backbone(network)


def test_training_fits_the_projection_and_examines_with_it(network, tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(20, 8, 16), dtype=np.uint8)
    for name, divisor in (("reference", 1), ("query", 3)):
        (tmp_path / name).mkdir()
        for number, picture in enumerate(pictures):
            Image.fromarray(picture // divisor).save(tmp_path / name / f"{number}.png")
    given = [f"--images.{name}={tmp_path / name}" for name in ("reference", "query")] + [f"--images.backbone={network}"]
    assert main(["train", "--config", "places-images", "--out", str(tmp_path), "--trainer.max_steps=2", *given]) == 0
    run = tmp_path / "places-images"
    rows = json.loads((run / "exam" / "results.json").read_text())["rows"]
    assert [row["method"] for row in rows] == ["learned", "no backbone", "untrained", "pixels"]
    assert rows[0]["recall_at_1"] == 1
    trained = load_place_weights(ImagePlaces(backbone=Backbone(network)), run).backbone
    assert not torch.equal(trained.projection, Backbone(network).projection)
