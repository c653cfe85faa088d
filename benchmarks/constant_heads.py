"""Write copies of a yard or RGB-D memory, each with one head replaced by a constant, for `vin eval revisit` to compare.

The constant is the head's mean output on a validation walk, which is what the rest of the memory was trained beside.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from vin.data.worlds import PictureWalk, YardWalk, fresh_mazes, fresh_yards
from vin.memory import LearnedMemory, load_memory, save_memory
from vin.memory.learned.settings import HEADS
from vin.modules.head import Head


@torch.no_grad()
def mean_outputs(source: str) -> dict[str, Tensor]:
    """By the heads' names, and before their limits."""
    memory, outputs = load_memory(source), defaultdict(list)
    for name, head in memory.named_modules():
        if isinstance(head, Head):
            head.out.register_forward_hook(lambda _, __, output, name=name: outputs[name].append(output.flatten(0, -2)))
    if memory.settings["appearance"] == "rgb":
        walk = fresh_mazes(1, 0, PictureWalk(frames=160), stream="validation")
    else:
        walk = fresh_yards(1, 0, YardWalk(noise=4, depth_noise=0.01), stream="validation")
    after = torch.arange(walk.length // 2, walk.length - 48, 16)[None]
    memory(walk.frames(), walk.queries(after, after + 48))
    return {name: torch.cat(parts).nanmean(0) for name, parts in outputs.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for HEAD.pt")
    parser.add_argument("--memory", default="learned-yard")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    means, whole = mean_outputs(options.memory), load_memory(options.memory)
    constant = whole.settings["constant_heads"]
    for kind in set(HEADS) - set(constant):
        memory = load_memory(options.memory, constant_heads=[*constant, kind])
        for name, head in memory.named_modules():
            if isinstance(head, Head) and not head.learned and name in means:
                head.constant.data += means[name]
        save_memory(memory, options.out / f"{kind}.pt")
    plain = LearnedMemory(**whole.settings | {"surface_widths": ()})
    plain.load_state_dict(whole.state_dict(), strict=False)
    save_memory(plain, options.out / "surface.pt")


if __name__ == "__main__":
    main()
