"""``vin train`` for the places experiment: on generated landscapes, or on two folders of images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vin.training.config import RunSettings, parse_settings, require


@dataclass
class LandscapeSettings:
    """Generated landscapes.

    Args:
        studies: Landscapes on which the channels' weights are fitted. Each takes about 2 s to measure.
        validation: Landscapes to validate on.
        exam: Landscapes in the closing exam.
    """

    studies: int = 16
    validation: int = 3
    exam: int = 4

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            require(count > 0, f"landscapes.{name}", count, "a positive number")


@dataclass
class ImageSettings:
    """Two traversals of a route, in which files of the same name show the same place.

    Args:
        reference: The folder of one traversal.
        query: The folder of the other.
        share: Only this first share of the route is used. The closing exam asks about the rest.
        validation: The last part of that share, which is held out to validate on.
        cell: Pixels along a cell of the encoder: 2, or 4 for a coarser one. A run whose config names none has 4.
        wide: With a cell of 2, a wider and more accurate encoder, which is trained by Muon in place of AdamW.
        backbone: The name or folder of a pretrained DINOv2, whose projection is fitted after the encoder is trained.
    """

    reference: str | None = None
    query: str | None = None
    share: float = 0.6
    validation: float = 0.15
    cell: int = 4
    wide: bool = False
    backbone: str | None = None

    def __post_init__(self) -> None:
        for name, folder in (("reference", self.reference), ("query", self.query)):
            require(folder is not None, f"images.{name}", "nothing", "a folder of images")
        require(0 < self.share <= 1, "images.share", self.share, "a share in (0, 1]")
        require(0 <= self.validation < 1, "images.validation", self.validation, "a share in [0, 1)")
        require(self.cell in (2, 4), "images.cell", self.cell, "2 or 4")


@dataclass
class Settings(RunSettings):
    """Place recognition.

    Args:
        batch: Views, or pairs of images, in a step.
        images: If given, the image encoder is trained on these, and no landscape is used.
    """

    batch: int = 32
    landscapes: LandscapeSettings = field(default_factory=LandscapeSettings)
    images: ImageSettings | None = None

    def __post_init__(self) -> None:
        require(self.batch > 1, "batch", self.batch, "at least 2")


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(Settings, argv, "Train place recognition.")
    import torch

    from vin.cli import eval_places
    from vin.data.image_folders import list_images, read_traversals
    from vin.modules.aerial.heads import AerialHeads
    from vin.modules.place_backbone import Backbone
    from vin.modules.place_images import ImagePlaces
    from vin.modules.place_weights import WEIGHTS_FILE, save_place_weights
    from vin.training.experiment import Experiment
    from vin.training.place_images import ImageExperiment
    from vin.training.places import LandscapeExperiment
    from vin.training.runs import fit, keep_earlier

    # Loaded first, so that a wrong name costs no training.
    name = settings.images.backbone if settings.images else None
    backbone = None if name is None else Backbone(name)
    torch.manual_seed(settings.seed)
    experiment: Experiment
    if images := settings.images:
        count = len(list_images(str(images.reference)))
        used = int(images.share * count)
        traversals = read_traversals(str(images.reference), str(images.query), slice(used))
        model = ImagePlaces(cell=images.cell, wide=images.wide and images.cell == 2)
        experiment = ImageExperiment(model, settings, traversals, settings.batch, images.validation)
        unseen = [f"--reference={images.reference}", f"--query={images.query}", f"--last={count - used}"]
        unseen += [] if name is None else [f"--backbone={name}"]
        exam = unseen if used < count else []
    else:
        sizes = settings.landscapes
        experiment = LandscapeExperiment(AerialHeads(), settings, settings.batch, sizes.studies, sizes.validation)
        exam = [f"--landscapes={sizes.exam}"]
    folder = fit(experiment)
    if experiment.trainer.is_global_zero:
        if backbone is not None and isinstance(experiment, ImageExperiment):
            print(f"Fitting the projection of {name}")
            experiment.add_backbone(backbone)
        weights = keep_earlier(folder / WEIGHTS_FILE)
        save_place_weights(experiment.model, weights, experiment.recipe())
        print(f"Wrote {weights}")
        if settings.exam and exam:
            eval_places.main([*exam, f"--weights={weights}", f"--out={Path(folder) / 'exam'}"])
