"""Time TwoViewGauge on a batch, beside a loop over scipy.optimize.least_squares.

SciPy gets the closed form as its start for nothing, and an analytic Jacobian. The layer's time includes the closed
form, the covariance and the condition number.
"""

import argparse
from functools import partial

import numpy as np
import torch
from measuring import Meter

from vin.data.relay import circle_scene, observe
from vin.exams.gauge.findings import target_error_mm
from vin.exams.gauge.rivals import scipy_fit
from vin.exams.report import print_table
from vin.modules.two_view_gauge import TwoViewGauge


def compare(problems: int, views: int, device: str, repeats: int) -> list[dict]:
    scene = circle_scene(problems, views)
    seen = observe(scene, 0.1, torch.Generator().manual_seed(0))
    start = TwoViewGauge(iterations=0)(**seen._asdict()).vector()
    arrays = [x.numpy() for x in (start, seen.vehicle_world, torch.cat(seen[1:3], 1), torch.cat(seen[3:], 1))]
    scipy_fit(*(array[0] for array in arrays))
    seconds, fits = Meter().timed(lambda: [scipy_fit(*problem) for problem in zip(*arrays, strict=True)])
    results = {"SciPy, Huber": (seconds, torch.from_numpy(np.stack(fits)))}

    on_device = {name: tensor.to(device) for name, tensor in seen._asdict().items()}
    for name, layer in (("vin, Huber", TwoViewGauge("huber")), ("vin, default loss", TwoViewGauge())):
        solve = partial(layer, **on_device)
        results[name] = Meter(device).milliseconds([solve], repeats)[0] / 1000, solve().vector().cpu()
    return [
        {
            "problems": problems,
            "views": views,
            "method": name,
            "ms": 1000 * seconds,
            "times SciPy's speed": results["SciPy, Huber"][0] / seconds,
            "target error (mm)": target_error_mm(estimate, scene.truth),
        }
        for name, (seconds, estimate) in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["4096x80", "64x80", "1x80", "16x5000"], help="PROBLEMSxVIEWS")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    sizes = [size.split("x") for size in options.sizes]
    rows = [row for count, views in sizes for row in compare(int(count), int(views), options.device, options.repeats)]
    print_table(rows, title=f"float64, 10 % outliers; {options.device}, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
