"""Time one PlaceCompatibility query against a growing store, beside the cosine softmax that one would write by hand."""

import argparse
from functools import partial
from itertools import product

import torch
from measuring import Meter
from torch import Tensor
from torch.nn.functional import normalize

from vin.exams.report import print_table
from vin.modules.place_compatibility import PlaceCompatibility


def by_hand(query: Tensor, places: Tensor, mask: Tensor, log_prior: Tensor) -> Tensor:
    cosine = (normalize(query)[:, None] @ normalize(places, dim=-1).mT)[:, 0]
    return (16 * cosine + log_prior).masked_fill(~mask, -torch.inf).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--places", type=int, nargs="+", default=[1_000, 10_000, 100_000, 300_000])
    parser.add_argument("--dims", type=int, nargs="+", default=[128, 384])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--processor_time", action="store_true", help="for a busy machine, with --threads 1")
    settings = parser.parse_args()
    torch.set_num_threads(settings.threads)
    meter, rows = Meter(settings.device, settings.processor_time), []
    for dim, count in product(settings.dims, settings.places):
        drawn = torch.randn(1, dim), torch.randn(1, count, dim), torch.rand(1, count) < 0.95, torch.randn(1, count)
        inputs = [x.to(settings.device) for x in drawn]
        query = partial(PlaceCompatibility(dim).to(settings.device), *inputs)
        with torch.no_grad():
            ours, theirs = meter.milliseconds([query, partial(by_hand, *inputs)], settings.repeats)
        (recorded,) = meter.milliseconds([query], settings.repeats)
        row = {"dim": dim, "places": count, "ms": ours, "ns per place": 1e6 * ours / count}
        rows.append(row | {"ms with autograd on": recorded, "ms by hand": theirs, "speed-up": theirs / ours})
    print_table(rows, title="One query, with a mask and a prior")


if __name__ == "__main__":
    main()
