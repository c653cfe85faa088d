import torch
import yaml

from vin.cli import main
from vin.data.worlds import RoomRanges, training_rooms
from vin.memory import LearnedMemory, load_memory
from vin.training.revisit.picture_loss import picture_terms
from vin.training.revisit.settings import Source

RANGES = {"frames": 16, "width": 20, "height": 16, "hand_held_share": 1.0, "exact_odometry_share": 1.0}


def train(folder, name, steps, warm_up, *options, memory=None):
    config = {
        "memory": {"class_path": "vin.memory.LearnedMemory", "init_args": memory or {"blender_widths": [8]}},
        "loss": {"sharp": True},
        "warm_up": {"blender": {"steps": warm_up, "batches": 4}},
        "data": {"rooms": {"world": "rooms", "batch_size": 2, "questions": 8, "ranges": RANGES}},
        "optimizer": {"muon": True, "lr": 0.003, "warmup": 0.0, "final": 1.0},
        "trainer": {"max_steps": steps, "validations": 0, "accelerator": "cpu"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config | {"exam": False, "rivals": []}))
    return main(["train", "--config", str(folder / "run.yaml"), "--out", str(folder), "--name", name, *options])


@torch.no_grad()
def error(memory):
    walks = training_rooms(4, 0, RoomRanges(**RANGES), stream="validation")
    after = torch.tensor([[5, 8, 11]]).expand(4, -1)
    view = memory(walks.frames(), walks.queries(after, after + 4)).view
    return (view.appearance - walks.appearance[:, after[0] + 4]).square().mean()


def test_the_warm_up_improves_the_read_and_changes_nothing_else(tmp_path):
    assert train(tmp_path, "run", 0, 60) == 0
    torch.manual_seed(0)
    first, trained = (
        LearnedMemory(blender_widths=[8], trust_poses=True),
        load_memory(tmp_path / "run", trust_poses=True),
    )
    changed = {name for name, x in first.state_dict().items() if not torch.equal(x, trained.state_dict()[name])}
    assert changed == {name for name in first.state_dict() if name.startswith("reader.")}
    assert error(trained) < error(first.eval())


def test_a_run_resumed_in_its_warm_up_ends_as_an_unbroken_one(tmp_path):
    assert train(tmp_path, "whole", 1, 4) == train(tmp_path, "broken", 0, 2) == 0
    longer = "--warm_up.blender.steps", "4", "--trainer.max_steps", "1"
    assert main(["train", "--resume", str(tmp_path / "broken"), *longer]) == 0
    whole, broken = (load_memory(tmp_path / name).state_dict() for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, atol=0, rtol=0)


def test_a_memory_without_a_blender_has_no_warm_up(tmp_path, capsys):
    assert train(tmp_path, "run", 2, 2, memory={"blender_widths": [], "decoder_widths": [4]}) == 1
    assert "warm_up.blender: it needs" in capsys.readouterr().err


def test_a_wrong_exposure_costs_less_than_other_errors_of_its_size():
    truth, weight = torch.full((1, 3, 8, 8), 0.5), torch.ones(1, 8, 8)
    stripes = 0.1 * (-1.0) ** torch.arange(8)
    brighter, striped = (picture_terms(truth + x, truth, weight, Source())["appearance"] for x in (0.1, stripes))
    torch.testing.assert_close(
        torch.stack([brighter, striped]), torch.tensor([0.1 * 0.2**0.5, 0.1]) * 1.5**0.5, atol=1e-3, rtol=0
    )
    fixed = picture_terms(truth + 0.1, truth, weight, Source(fixed_exposure=True))["appearance"]
    torch.testing.assert_close(fixed, striped, atol=1e-3, rtol=0)


def test_unseen_ground_takes_no_gradient_from_the_revisit_pixels():
    truth, weight = torch.full((1, 3, 8, 8), 0.5), torch.tensor([10.0, 1.0]).repeat_interleave(4).expand(1, 8, 8)
    gradients = []
    for unseen in (0.01, 0.3):
        stripes = torch.where(weight > 1, 0.01, unseen) * (-1.0) ** torch.arange(8)
        answer = (truth + stripes).requires_grad_()
        gradients += torch.autograd.grad(picture_terms(answer, truth, weight, Source())["appearance"], answer)
    torch.testing.assert_close(gradients[0][..., :4], gradients[1][..., :4])
