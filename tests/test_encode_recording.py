import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from vin.data import open_recording
from vin.data.recordings import episode_arrays, write_episode_file
from vin.data.worlds import PictureWalk, fresh_rooms


def tiny_autoencoder(folder, rgb):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=[4, 4], norm_num_groups=2, **blocks)
    model.save_pretrained(folder)
    return model.eval().encode(2 * rgb - 1).latent_dist.mode() * model.config.scaling_factor


def tiny_transformer(folder, rgb):
    library = pytest.importorskip("transformers")
    config = library.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=4, image_size=16
    )
    backbone = library.Dinov2Backbone(config).eval()
    model = library.Dinov2Model(config)
    model.load_state_dict(backbone.state_dict())
    model.save_pretrained(folder)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return backbone((rgb - mean) / deviation).feature_maps[-1]


@pytest.mark.parametrize("model", [tiny_autoencoder, tiny_transformer])
def test_the_file_holds_the_models_latents_beside_the_walk(model, tmp_path):
    write_episode_file(tmp_path / "walk.npz", episode_arrays(fresh_rooms(1, walk=PictureWalk(5, 16, 12))))
    walk = open_recording(tmp_path / "walk.npz").read()
    expected = model(tmp_path / "model", walk.appearance[0])
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples/encode_recording.py"))
    script["main"](
        [str(tmp_path / "walk.npz"), str(tmp_path / "out.npz"), f"--model={tmp_path / 'model'}", "--batch=2"]
    )
    encoded = open_recording(tmp_path / "out.npz").read()
    assert_close(encoded.appearance[0], expected, atol=1e-4, rtol=0)
    assert_close((encoded.colour, encoded.depth), (walk.appearance, walk.depth))
    assert_close(encoded.world_from_camera.tensor(), walk.world_from_camera.tensor())
