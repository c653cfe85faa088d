"""Write what results.sh has left in a folder into the tables and figures of docs/results.md and the README.

A table follows a line ``<!-- table: NAME -->``. A cell whose exam was not run is left as it is, and is reported.
"""

import argparse
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Values: TypeAlias = NDArray[np.float64]  # one for each of an exam's recordings; NaN where it was not run
Cell = str | None  # None where it was not run
Rows = Iterator[Sequence[Cell]]  # the first is the header

PAGES = ("README.md", "docs/results.md")
FIGURES = {
    "drift.png": "drift-figure/drift.png",
    "walk.gif": "walk/walk.gif",
    "yard-closure.png": "walk/closure.png",
    "intel-paths.png": "raw-intel/learned/paths.png",
    "maze-views.png": "maze/learned/views.png",
}
MARKED = re.compile(r"^(<!-- table: (\w+) -->\n)((?:\|.*\n)*)", re.MULTILINE)
TRUSTING = "learned-rgbd:trust_poses=true"
YARD_RIVALS, LASER_RIVALS = ("map-closure", "map"), ("occupancy", "keyframes", "map")


@dataclass(frozen=True)
class Exam:
    """One exam's folders, one for each of the recordings that share a cell."""

    folders: Sequence[Path]
    noise: float | None = None  # chooses among several levels

    def rows(self, folder: Path) -> Iterator[dict[str, Any]]:
        for group in ("learned", "aligned", "rivals", "controls", ""):
            if (path := folder / group / "results.json").exists():
                rows = json.loads(path.read_bytes())["rows"]
                # Controls are run beside the memory itself, perhaps on fewer worlds.
                yield from (row for row in rows if group != "controls" or row["control"])

    def mark(self, name: str, read: Callable[[Any], float] = float, **fields: Any) -> Values:
        """The mark of the row that has those ``fields``."""
        fields |= {} if self.noise is None else {"noise": self.noise}
        matches = ([row for row in self.rows(folder) if fields.items() <= row.items()] for folder in self.folders)
        found = [rows[0].get(name) if rows else None for rows in matches]
        return np.array([np.nan if value is None else read(value) for value in found])

    def of(self, memory: str, name: str, read: Callable[[Any], float] = float) -> Values:
        return self.mark(name, read, memory=memory)

    def best(self, memories: Sequence[str], name: str) -> tuple[str, Values]:
        """One that was not run wins, since it might have."""
        marks = [self.of(memory, name) for memory in memories]
        winner = int(np.argmax(np.mean(marks, 1)))
        return memories[winner], marks[winner]

    def with_interval(self, memory: str, name: str, digits: int) -> Cell:
        low, high = (show(self.of(memory, "interval", end), digits) for end in (min, max))
        return join("{} [{}, {}]", show(self.of(memory, name), digits), low, high)


@dataclass(frozen=True)
class Results:
    folder: Path

    def __call__(self, *names: str, noise: float | None = None) -> Exam:
        return Exam([self.folder / name for name in names], noise)

    def kitchen(self, name: str, noise: float | None = None) -> Exam:
        return self(f"{name}-first", f"{name}-second", noise=noise)


def show(values: Values, digits: int) -> Cell:
    return None if np.isnan(values).any() else ", ".join(f"{value:z.{digits}f}" for value in values)


def mean(values: Values, digits: int) -> Cell:
    return show(values.mean(keepdims=True), digits)


def join(template: str, *cells: Cell) -> Cell:
    return None if None in cells else template.format(*cells)


def named(memory: str, values: Values, digits: int) -> Cell:
    return join("`{}` {}", memory, show(values, digits))


def goal(text: str, *margins: Values) -> Cell:
    """In bold unless every margin is at least 0."""
    least = np.concatenate(margins).min()
    return None if np.isnan(least) else text if least >= 0 else f"**{text}**"


def recall(results: Results) -> Rows:
    yield "Recall", "`size`", "`psnr`", "`lpips`", "Rival", "Its `psnr`", "Its `lpips`", "Goal"
    whole, no_depth = results.kitchen("recall"), results.kitchen("no-depth")
    for label, exam, memory, rival, share in (
        ("Default settings", whole, TRUSTING, "warp", 0.75),
        ("`capacity=176`", whole, f"{TRUSTING},capacity=176", "warp:share=0.5", None),
        ("`capacity=80`", whole, f"{TRUSTING},capacity=80", "warp:share=0.25", None),
        ("No depth", no_depth, "learned-rgbd", "sweep", 0.85),
    ):
        psnr, lpips, its_psnr, its_lpips = (exam.of(x, mark) for x in (memory, rival) for mark in ("psnr", "lpips"))
        goals = [goal("1 dB more", psnr - its_psnr - 1)]
        goals += [goal(f"{share} of its `lpips`", share * its_lpips - lpips)] if share else []
        ours = mean(exam.of(memory, "size"), 2), show(psnr, 1), show(lpips, 3)
        theirs = f"`{rival}`", show(its_psnr, 1), show(its_lpips, 3)
        yield label, *ours, *theirs, join(", ".join(["{}"] * len(goals)), *goals)
    for label, control in (("Untrained", "untrained"), ("State emptied", "emptied")):
        psnr, lpips = (whole.mark(mark, control=control) for mark in ("psnr", "lpips"))
        yield label, "", show(psnr, 1), show(lpips, 3), "", "", "", ""


def revisit(results: Results) -> Rows:
    yield "Revisit", "`psnr_matched`", "`lpips`"
    exam, rivals = results.kitchen("revisit"), ("warp", "map:blur=1,blend=0.2")
    rows: dict[str, Any] = {"`learned-rgbd`": {"memory": TRUSTING}, "Untrained": {"control": "untrained"}}
    for label, fields in (rows | {f"`{rival}`": {"memory": rival} for rival in rivals}).items():
        yield label, show(exam.mark("psnr_matched", **fields), 1), show(exam.mark("lpips", **fields), 3)
    psnr, lpips = (partial(exam.of, name=mark) for mark in ("psnr_matched", "lpips"))
    yield (
        "Goal",
        goal("The best rival's", *(psnr(TRUSTING) - psnr(rival) for rival in rivals)),
        goal("0.9 of the best rival's", *(0.9 * lpips(rival) - lpips(TRUSTING) for rival in rivals)),
    )


def uncertainty(results: Results) -> Rows:
    yield "Spearman correlation with the error", "`uncertainty`", "Lack of `coverage`", "Goal"
    for name in ("recall", "revisit"):
        ours, plain = (results.kitchen(name).of(TRUSTING, f"spearman_{x}") for x in ("uncertainty", "coverage"))
        yield name.title(), show(ours, 2), show(plain, 2), goal("Above coverage's", ours - plain)


def tracking(results: Results) -> Rows:
    yield "Given", "`path_error`", "After closures", "Compared with", "Recall's `lpips`", "Goal"
    for label, exam, rival, limit in (
        ("Reference poses", results.kitchen("drifting", 0), None, 1),
        ("Noise 2", results.kitchen("drifting", 2), None, 4),
        ("Noise 2, tilt noise 0.004", results.kitchen("tilting"), None, 4),
        ("No odometry", results.kitchen("no-odometry"), "track", 4.5),
        ("No odometry, TUM fr1_xyz", results("fr1_xyz"), "track", 1.4),
        ("No odometry, TUM fr1_rpy", results("fr1_rpy"), "track", 2.0),
    ):
        ours = partial(exam.of, "learned-rgbd")
        error, closed, odometry = (100 * ours(f"{name}_error") for name in ("path", "closed", "odometry"))
        other = named(rival, 100 * exam.of(rival, "path_error"), 1) if rival else join("odometry {}", show(odometry, 1))
        lpips, goals = "" if "TUM" in label else show(ours("lpips"), 3), goal(str(limit), limit - error)
        if label.startswith("Noise"):
            goals = join("{}, {}", goals, goal("an `lpips` of 0.3", 0.3 - ours("lpips")))
        yield label, show(error, 1), show(closed, 1), other, lpips, goals
    error = 100 * results("open3d").mark("open3d_error", part="no_odometry")
    yield "No odometry, first visit", "", "", join("Open3D {}", show(error, 0)), "", ""


def flags(results: Results) -> Rows:
    yield "Given", "Poses over 30 cm off", "Of those, flagged", "Of the others, not flagged"
    for label, exam, memory in (
        ("Noise 2", results.kitchen("drifting", 2), "learned-rgbd"),
        ("No odometry", results.kitchen("no-odometry"), "learned-rgbd"),
        ("Mazes with a network's depth and noise 2", results("monocular", noise=2), "learned-rgbd"),
        ("Intel and Freiburg 079, raw odometry", results("raw-intel", "raw-fr079"), "learned-laser"),
    ):
        lost, caught, held = (exam.of(memory, x) for x in ("lost_frames", "lost_flagged", "held_flagged"))
        yield label, show(lost, 0), show(lost * np.nan_to_num(caught), 0), show(held, 2)


def second_visit(results: Results) -> Rows:
    yield "Memory", "Found itself", "Median error, cm", "False joins", "Cost of a frame"
    for label, control in (("`learned-rgbd`", None), ("Untrained", "untrained")):
        mark = partial(results("second-visit").mark, control=control)
        found, starts, joins, tries = (mark(name) for name in ("found", "starts", "false_joins", "tries"))
        false = "" if control else join("{} in {}", show(joins, 0), show(tries, 0))
        error, cost = show(100 * mark("median_error"), 1), show(mark("cost"), 1)
        yield label, join("{} of {}", show(found, 0), show(starts, 0)), error, false, cost
    ours = partial(results("second-visit").mark, control=None)
    every, none = goal("Every start", ours("found") - ours("starts")), goal("None", -ours("false_joins"))
    yield "Goal", every, "", none, goal("2", 2 - ours("cost"))


def _losses(exam: Exam, measure: str, labels: dict[str, str]) -> Rows:
    for label, name in ({"None": "nothing"} | labels).items():
        mark = partial(exam.mark, stand_in=name)
        loss = join("{} [{}, {}]", show(mark("loses"), 2), *(show(mark("interval", end), 2) for end in (min, max)))
        yield label, show(mark(measure), 2), "" if name == "nothing" else loss


def stand_ins(results: Results) -> Rows:
    yield "Stand-in", "Starts found", "Loses"
    labels = {
        "Plain cosines for the place head": "place head: plain cosines",
        "The encoder and the matcher, untrained": "encoder and matcher: untrained",
        "Least squares for the gauge": "gauge: least squares",
        "The keyframe's pose for the gauge": "gauge: the keyframe's pose",
    }
    yield from _losses(results("stand-ins"), "found", labels)


def read_stand_ins(results: Results) -> Rows:
    yield "Stand-in", "`psnr_revisit`", "Loses"
    labels = {
        "A weighted sum of cues for the place head": "place head: a weighted sum",
        "The nearest angle for the directional history": "directional history: the nearest angle",
    }
    yield from _losses(results("read-stand-ins"), "psnr_revisit", labels)


def yard(results: Results) -> Rows:
    yield "Walk", "`learned-yard`", "Its worst yard", "`map-aligned`", "Best hand-written", "Goal"
    for label, exam, least in (
        ("Exact poses", results("yard", noise=0), 0.99),
        ("60 steps a lap", results("quick"), 0.98),
        ("Noise 1", results("yard", noise=1), 0.99),
        ("Noise 4", results("yard", noise=4), 0.98),
        ("Noise 8", results("yard", noise=8), 0.98),
        ("Noise 4, 1 % depth noise", results("noisy-depth"), 0.92),
        ("Twins, noise 4, 480 steps a lap", results("twins"), 0.97),
        ("Push, lap 3, noise 1", results("push"), 0.95),
        ("Kidnap, lap 3, noise 1", results("kidnap"), 0.95),
    ):
        ours = exam.with_interval("learned-yard", "post_iou", 3), show(exam.of("learned-yard", "scores", min), 2)
        theirs = show(exam.of("map-aligned", "post_iou"), 3), named(*exam.best(YARD_RIVALS, "post_iou"), 3)
        yield label, *ours, *theirs, goal(str(least), exam.of("learned-yard", "post_iou") - least)
    for label, control in (("untrained", "untrained"), ("state emptied", "emptied")):
        yield f"Exact poses, {label}", show(results("yard").mark("post_iou", control=control), 3), "", "", "", ""


def ablations(results: Results) -> Rows:
    yield "Without", "Walk", "Loses"
    for label, walk, memory in (
        ("Erasing", "push", "learned-yard:erase=false"),
        ("Place recognition", "kidnap", "learned-yard:recognise=false"),
        ("The two-view start", "kidnap", "learned-yard:gauge_start=false"),
        ("The pose graph", "noisy-depth", "learned-yard:pose_graph=false"),
        ("The constant-velocity prior", "noisy-depth", "learned-yard:momentum=false"),
        ("Curvature", "noisy-depth", "learned-yard:follow_curves=false"),
        ("The surface head", "noisy-depth", "surface.pt"),
        ("The `match` head", "noisy-depth", "match.pt"),
    ):
        exam = results(f"{walk}-ablated")
        names = [row["memory"] for row in exam.rows(exam.folders[0]) if Path(row["memory"]).name == memory]
        loss = results(walk).of("learned-yard", "post_iou") - exam.of(next(iter(names), memory), "post_iou")
        yield label, walk.replace("-", " "), show(loss, 3)


def laser(results: Results) -> Rows:
    yield "Log and poses", "`learned-laser`", "Best hand-written", "Goal"
    for label, name, least in (
        ("Intel, raw odometry", "raw-intel", 0.7),
        ("Freiburg 079, raw odometry", "raw-fr079", 0.7),
        ("Intel, corrected", "corrected-intel", 0.85),
        ("Freiburg 079, corrected", "corrected-fr079", 0.8),
    ):
        ours, rival = results(name).of("learned-laser", "beams_hit"), results(name).best(LASER_RIVALS, "beams_hit")
        yield label, show(ours, 3), named(*rival, 3), goal(f"{least:.2f}", ours - least)
    for label, control in (("untrained", "untrained"), ("state emptied", "emptied")):
        score = results("corrected-intel").mark("beams_hit", control=control)
        yield f"Intel, corrected, {label}", show(score, 3), "", ""


def mazes(results: Results) -> Rows:
    yield "World", "`learned-rgbd`", "`warp`", "Goal"
    exact = results("maze").of("learned-rgbd", "psnr_revisit")
    for label, exam, text, least in (
        ("Generated mazes", results("maze"), "27.0", 27.0),
        ("The same with a network's depth", results("monocular", noise=0), "", 0),
        ("The same with noise 2 as well", results("monocular", noise=2), "Within 2 dB of the first row", exact - 2),
        ("Memory Maze", results("memory-maze"), "27.4", 27.4),
    ):
        scores = (exam.with_interval(memory, "psnr_revisit", 1) for memory in ("learned-rgbd", "warp"))
        yield label, *scores, text and goal(text, exam.of("learned-rgbd", "psnr_revisit") - least)


def open3d(results: Results) -> Rows:
    yield "Job", "`learned-rgbd`, ms", "Open3D, ms", "Ratio", "Goal"
    small, large = results("open3d"), results("open3d-large")
    jobs: list[tuple[str, Exam, str, int | None, float]] = [("A read", small, "read", None, 2.0)]
    for label, part, most in (
        ("Trusted poses", "trusted", 0.5),
        ("Tracked", "tracked", 0.5),
        ("No odometry", "no_odometry", 1.0),
    ):
        jobs += [(f"{label}, 64 frames a call", small, part, 64, most), (f"{label}, one a call", small, part, 1, most)]
    jobs += [
        ("640 x 480: a read", large, "read", None, 2.0),
        ("640 x 480: trusted poses, one a call", large, "trusted", 1, 0.5),
        ("640 x 480: tracked, one a call", large, "tracked", 1, 0.5),
    ]
    for label, exam, part, at_once, most in jobs:
        ours, theirs, ratio = (exam.mark(x, part=part, at_once=at_once) for x in ("ms", "open3d_ms", "ratio"))
        yield label, show(ours, 1), show(theirs, 1), show(ratio, 2), goal(f"{most:g}", most - ratio)


def streams(results: Results) -> Rows:
    yield "Stream", "Measured", "Goal"
    exam = results("streams")
    for sensor in ("strips", "scans"):
        rate = exam.mark("and its pose", sensor=sensor)
        yield f"Poses a second from {sensor}, one frame a call", show(rate, 0), goal("100", rate - 100)
    for label, name, most in (("A read's cost", "growth", 1.5), ("The state's size", "their growth", 1.25)):
        growth = exam.mark(name, part="read")
        yield (
            f"{label} after 5,000 frames in a maze, over that after 500",
            show(growth, 2),
            goal(str(most), most - growth),
        )
    # A third and a tenth of what this count gives for release 0.4.0.
    for label, name, most in (("Kernel launches", "launches", 11_600), ("Waits for the device", "waits", 22)):
        count = results("launches").mark(name, file="all")
        yield f"{label}, for two yards of 96 frames", show(count, 0), goal(str(most), most - count)


def summary(results: Results) -> Rows:
    yield "Exam", "vin", "Strongest rival"
    no_odometry = results.kitchen("no-odometry")
    for label, exam, memory, rival_exam, rival in (
        ("Real video: recall of withheld frames (dB, LPIPS)", results.kitchen("recall"), TRUSTING, None, "warp"),
        ("The same with no depth", results.kitchen("no-depth"), "learned-rgbd", None, "sweep"),
        ("The same with drifting odometry", results.kitchen("drifting", 2), "learned-rgbd", no_odometry, "track"),
    ):
        ours, theirs = (
            join("{}, {}", mean(of("psnr"), 1), mean(of("lpips"), 3))
            for of in (partial(exam.of, memory), partial((rival_exam or exam).of, rival))
        )
        yield label, ours, join("`{}` {}", rival, theirs)
    ours, theirs = (mean(100 * no_odometry.of(memory, "path_error"), 1) for memory in ("learned-rgbd", "track"))
    yield "Real video with no odometry (path error, cm)", ours, join("`track` {}", theirs)
    in_yard = "learned-yard", ("map-aligned", *YARD_RIVALS), "post_iou", 3
    on_scans = "learned-laser", LASER_RIVALS, "beams_hit", 2
    for label, exam, (memory, rivals, name, digits) in (
        ("Intel lab: real scans, raw odometry (beams hit)", results("raw-intel"), on_scans),
        ("Freiburg 079, the same", results("raw-fr079"), on_scans),
        ("Generated mazes, RGB-D (dB)", results("maze"), ("learned-rgbd", ("warp",), "psnr_revisit", 1)),
        ("Yard, heavy drift (IoU of the posts)", results("yard", noise=8), in_yard),
        ("Yard, drift and 1 % depth noise", results("noisy-depth"), in_yard),
    ):
        yield label, show(exam.of(memory, name), digits), named(*exam.best(rivals, name), digits)


_OF_VIDEO = recall, revisit, uncertainty, tracking, flags, second_visit, stand_ins, read_stand_ins
TABLES = {table.__name__: table for table in (summary, *_OF_VIDEO, yard, ablations, laser, mazes, open3d, streams)}


def _line(cells: Sequence[Cell]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells) + "\n"


def filled(name: str, old: str, results: Results) -> str:
    """The table of that ``name``. Its ``old`` cells are found by the names of their rows and columns."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in old.splitlines()]
    before: dict[tuple[Cell, Cell], str] = {
        (line[0], column): cell for line in lines[2:] for column, cell in zip(lines[0], line, strict=True)
    }
    header, *rows = TABLES[name](results)
    if left := [row[0] for row in rows if None in row]:
        print(f"{name}: not all was run, so cells are left as they are in", *left, sep="\n    ")
    text = _line(header) + "|" + "---|" * len(header) + "\n"
    for row in rows:
        cells = zip(header, row, strict=True)
        text += _line([before.get((row[0], column), "not run") if new is None else new for column, new in cells])
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the folder that results.sh wrote into")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="the checkout (this one)")
    options = parser.parse_args(argv)
    results = Results(options.results)
    for page in (options.root / name for name in PAGES):
        text = MARKED.sub(lambda found: found[1] + filled(found[2], found[3], results), page.read_text("utf-8"))
        page.write_text(text, "utf-8")
    for name, source in FIGURES.items():
        if (options.results / source).exists():
            shutil.copyfile(options.results / source, options.root / "docs" / "figures" / name)
        else:
            print(f"{name}: {source} was not made, so it is left as it is")


if __name__ == "__main__":
    main()
