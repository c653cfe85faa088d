"""Files of a user's classes, which release 0.4.0 wrote with their own settings and the learned memory's weights."""

from pathlib import Path

import pytest
import torch

from vin.data.worlds import PictureWalk, fresh_rooms
from vin.memory import LearnedMemory, Memory, load_memory, save_memory

RELEASED = Path(__file__).with_name("learned-pictures-v4") / "memory.pt"


class Plain(LearnedMemory):
    pass


class PassesOn(LearnedMemory):
    def __init__(self, gain=1.0, **settings):
        super().__init__(**settings)
        self.gain = torch.nn.Parameter(torch.tensor(gain))


class Closed(LearnedMemory):
    def __init__(self, trust_poses=False):
        super().__init__(3, "rgb", trust_poses=trust_poses, chunk=2)


class Holder(Memory):
    def __init__(self, trust_poses=False):
        super().__init__()
        self.inner = LearnedMemory(trust_poses=trust_poses, chunk=2)

    def forward(self, *inputs):
        return self.inner(*inputs)


@pytest.mark.parametrize("kind", [Plain, PassesOn, Closed, Holder])
@torch.no_grad()
def test_it_answers_as_the_learned_memory_does_and_is_saved_again(kind, tmp_path):
    saved = torch.load(RELEASED)
    saved["class_path"], saved["settings"]["plain_share"] = f"{__name__}.{kind.__name__}", 0.0
    if kind is PassesOn:
        saved["settings"]["gain"], saved["weights"]["gain"] = 2.0, torch.tensor(3.0)
    if kind in (Closed, Holder):
        saved["settings"] = {"trust_poses": False}
    if kind is Holder:
        saved["weights"] = {f"inner.{name}": x for name, x in saved["weights"].items()}
    torch.save(saved, tmp_path / "released.pt")
    first = load_memory(tmp_path / "released.pt")
    save_memory(first, tmp_path / "again.pt")

    walk = fresh_rooms(1, 0, PictureWalk(frames=6, width=8, height=6), stream="validation")
    inputs = walk.frames(), walk.queries(torch.tensor([[5]]), torch.tensor([[2]]))
    expected = load_memory(RELEASED, trust_poses=True, plain_share=0.0)(*inputs).view.appearance
    for name in ("released.pt", "again.pt"):
        memory = load_memory(tmp_path / name, trust_poses=True)
        assert isinstance(memory, kind) and getattr(memory, "gain", 3) == 3
        assert torch.equal(memory(*inputs).view.appearance, expected)
