"""Subclasses, and modules among a memory's settings."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from vin.errors import InputError
from vin.memory import LearnedMemory, Memory, load_memory, save_memory
from vin.memory.building import untrained
from vin.memory.time_indexed import GruMemory
from vin.modules import Configurable


class Host(Memory):
    def __init__(self, width=2, decoder=None):
        super().__init__()
        self.layer, self.decoder = nn.Conv2d(width, 2, 1), decoder


class Scaled(Configurable):
    def __init__(self, gain=1.0, inner=None):
        super().__init__()
        self.gain, self.inner, self.layer = gain, inner, nn.Linear(2, 2)


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)


class PassesOn(LearnedMemory):
    def __init__(self, extra=0.5, **settings):
        super().__init__(trust_poses=True, **settings)


class PassesAll(PassesOn):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)


class PassesNothing(LearnedMemory):
    def __init__(self, **head):
        super().__init__(cell_size=0.2)
        self.head = nn.Linear(2, 2, **head)


def reloaded(memory, tmp_path, **overrides):
    save_memory(memory, tmp_path / "memory.pt")
    loaded = load_memory(tmp_path / "memory.pt", **overrides)
    assert_close(loaded.state_dict(), memory.state_dict(), rtol=0, atol=0)
    return loaded


@pytest.mark.parametrize(
    ("make", "needed"),
    [
        (lambda: PassesOn(cell_size=0.1), {"extra": 0.5, "cell_size": 0.1, "trust_poses": True}),
        (lambda: PassesAll(3.0, cell_size=0.1), {"extra": 3.0, "cell_size": 0.1, "trust_poses": True}),
        (PassesAll, {"extra": 0.5, "appearance": "rgb"}),
        (lambda: PassesNothing(bias=False), {"bias": False, "cell_size": 0.2}),
    ],
)
def test_a_subclass_has_its_bases_settings_and_comes_back_from_a_file(make, needed, tmp_path):
    memory = make()
    assert needed.items() <= memory.settings.items()
    assert reloaded(memory, tmp_path).settings == memory.settings == copy.deepcopy(memory).settings


def test_the_defaults_that_a_subclass_left_to_its_base_are_stored(tmp_path):
    assert PassesOn(cell_size=0.1).arguments()["features"] == LearnedMemory().settings["features"]


def test_a_base_class_does_not_judge_the_settings_of_a_subclass():
    class Dropping(GruMemory):
        def __init__(self, dropout=0.1, **settings):
            super().__init__(**settings)

    assert Dropping(hidden=8, width=8, features=4, decoder_widths=(4,)).settings["dropout"] == 0.1


def test_a_module_whose_arguments_are_known_comes_back_by_itself(tmp_path):
    decoder = reloaded(Host(decoder=Scaled(3.0, inner=Fixed())), tmp_path).decoder
    assert decoder.gain == 3.0 and type(decoder.inner) is Fixed
    configured = load_memory(Host, decoder={"class_path": "torch.nn.Conv2d", "init_args": CONVOLUTION})
    assert reloaded(copy.deepcopy(configured), tmp_path).decoder.stride == (2, 2)


CONVOLUTION = {"in_channels": 2, "out_channels": 3, "kernel_size": 1, "stride": 2}


def test_any_other_module_is_loaded_into_a_new_one(tmp_path):
    reloaded(Host(decoder=nn.Conv2d(**CONVOLUTION)), tmp_path, decoder=nn.Conv2d(**CONVOLUTION))
    with pytest.raises(InputError, match=r"load_memory\(path, decoder=Conv2d\(...\)\)"):
        load_memory(tmp_path / "memory.pt")
    with pytest.raises(InputError, match="do not fit Host with decoder changed"):
        load_memory(tmp_path / "memory.pt", decoder=Fixed())


def test_a_module_that_the_file_lacks_keeps_its_own_weights(tmp_path):
    plain, decoder = Host(), Fixed()
    own = decoder.layer.weight.clone()
    save_memory(plain, tmp_path / "memory.pt")
    memory = load_memory(tmp_path / "memory.pt", decoder=decoder)
    assert torch.equal(memory.layer.weight, plain.layer.weight) and torch.equal(memory.decoder.layer.weight, own)
    reloaded(memory, tmp_path)


@pytest.mark.parametrize("decoder", [Scaled, Fixed, lambda: nn.Sequential(nn.Linear(2, 2))])
def test_an_untrained_control_shares_no_weights(decoder):
    memory = Host(decoder=decoder())
    assert not any(map(torch.equal, memory.parameters(), untrained(memory).parameters()))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("layer", lambda: nn.Conv2d(2, 5, 1)),
        ("layer", lambda: nn.Conv2d(2, 2, 1, stride=2)),
        ("layer", lambda: nn.ConvTranspose2d(2, 2, 1)),
        ("layer", lambda: None),
        ("decoder", lambda: Scaled(2.0)),
        ("added", nn.ReLU),
        ("added", lambda: nn.Parameter(torch.ones(1))),
    ],
)
def test_saving_is_refused_after_a_part_was_replaced(name, part, tmp_path):
    memory = Host(decoder=Scaled())
    setattr(memory, name, part())
    with pytest.raises(InputError, match=f"{name}.*give parts to the constructor"):
        save_memory(memory, tmp_path / "memory.pt")
    assert not list(tmp_path.iterdir())


def test_a_part_replaced_by_its_like_is_saved_and_saving_draws_no_random_numbers(tmp_path):
    memory = Host()
    memory.layer, before = nn.Conv2d(2, 2, 1), torch.get_rng_state()
    save_memory(memory, tmp_path / "memory.pt")
    assert torch.equal(torch.get_rng_state(), before)
    reloaded(memory, tmp_path)


def test_a_class_that_no_file_could_name_is_refused(tmp_path):
    class Local(Host):
        pass

    with pytest.raises(InputError, match="top of a module"):
        save_memory(Local(), tmp_path / "memory.pt")
