"""Training of the image encoder on two aligned traversals of a route."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from vin.data.image_folders import Traversals
from vin.errors import InputError
from vin.modules.place_backbone import Backbone
from vin.modules.place_encoder import local_contrast, local_mean, nudges, warp
from vin.modules.place_images import ImagePlaces
from vin.training.config import RunSettings
from vin.training.experiment import Experiment
from vin.training.muon import Muon

_LEAST_PAIRS = 8
_AS_FILMED = 0.3  # the share of images that keep their own weather


class ImageExperiment(Experiment):
    """Contrasts whole frames, and regions, of the same place with those of others. The last pairs only validate."""

    model: ImagePlaces

    def __init__(self, model: ImagePlaces, settings: RunSettings, images: Traversals, batch: int, held: float) -> None:
        super().__init__(model, settings)
        known = images.truth >= 0
        pairs = torch.stack([images.references[images.truth[known]], images.queries[known]])
        if pairs.shape[1] < _LEAST_PAIRS:
            raise InputError(
                f"images: {pairs.shape[1]} queries have a reference of the same name; training needs {_LEAST_PAIRS}"
            )
        split = max(2, int(pairs.shape[1] * (1 - held)))
        self.batch, self.pairs, self.held_out = batch, pairs[:, :split], pairs[:, split:]
        # A stop gives many frames of one place; together they are drawn as often as any other place.
        detail = normalize(local_contrast(self.pairs[0]).flatten(1))
        self.chance = 1 / (detail @ detail.T > 0.85).sum(1).clamp(min=1)
        # Features that need not bridge the difference between the two cameras can be sharper.
        if model.encoder.wide:
            model.encoder.offset.copy_(camera_offset(*self.pairs[:, :: 1 + split // 600]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return Muon(self.groups) if self.model.encoder.wide else super().configure_optimizers()

    def losses(self, step: int) -> dict[str, Tensor]:
        pairs = self.pairs[:, self.chance.multinomial(min(self.batch, len(self.chance)))].to(self.device)
        with torch.autocast(self.device.type, enabled=False):
            images = self._move(pairs).clamp(0, 1)
            images = torch.where(torch.rand_like(images[..., :1, :1]) < _AS_FILMED, images, _relight(images))
        features = self.model.encoder(images).float()
        features = features - features.mean(0)  # as in use, what all places share earns nothing
        regions = features.unflatten(2, (4, -1)).unflatten(4, (4, -1)).permute(2, 4, 0, 3, 5, 1)
        ours, theirs = regions.flatten(3).flatten(0, 1).chunk(2, 1)
        similarity = ours @ theirs.mT / regions.shape[3:5].numel()
        return {"frames": _contrast(100 * similarity.mean(0)), "regions": _contrast(45 * similarity)}

    def validate(self) -> dict[str, float]:
        references, queries = self.held_out.to(self.device)
        if not len(queries):
            return {}
        best = self.model(queries, references).log_prob[:, :-1].argmax(1).cpu()
        return {"recall_at_1": float((best == torch.arange(len(best))).float().mean())}

    def add_backbone(self, backbone: Backbone) -> None:
        """Fit ``backbone`` to the training pairs and give it to the trained model. No checkpoint holds it."""
        references, queries = self.pairs
        backbone.to(self.trainer.strategy.root_device).fit(references, queries, self.chance)
        self.model.backbone = backbone.to(self.device)

    def _move(self, pairs: Tensor) -> Tensor:
        """Pairs are mirrored at random, zoomed and shifted, which makes new places, and then jittered.

        The whole batch shares the zoom and shift, since framing would otherwise tell its places apart.
        """
        count = pairs.shape[1]
        matrix = self._affine(1, zoom=0.25, shift=0.2, shear=0.1).repeat(2, count, 1, 1)
        matrix[:, :, 0] *= 2 * torch.randint(2, (count, 1), device=self.device) - 1
        matrix[1] = nudges(self.model.encoder.offset[None], *pairs.shape[3:]) @ matrix[1]
        jitter = self._affine(2 * count, zoom=0.005, shift=0.01, shear=0.003)
        return warp(pairs.flatten(0, 1), matrix.flatten(0, 1) @ jitter)

    def _affine(self, count: int, zoom: float, shift: float, shear: float) -> Tensor:
        draw = 2 * torch.rand(count, 3, 3, device=self.device) - 1
        matrix = draw * draw.new_tensor([[0, shear, shift], [shear, 0, shift], [0, 0, 0]])
        return matrix + (draw.diagonal(0, 1, 2) * draw.new_tensor([zoom, zoom, 0])).exp().diag_embed()


def camera_offset(references: Tensor, queries: Tensor) -> Tensor:
    """The one step ``[3]`` of `nudges`, under 2 pixels each way, that best lays all queries on their references."""

    def edges(images: Tensor, step: Tensor) -> Tensor:
        moved = warp(images, nudges(step.expand(len(images), 3), *images.shape[2:]))
        down, across = torch.gradient(local_contrast(moved.clamp(min=0)), dim=(2, 3))
        # With its angle doubled, an edge is the same whichever side of it is the brighter.
        doubled = torch.cat([across**2 - down**2, 2 * across * down], 1) / (across**2 + down**2 + 0.1)
        return normalize((doubled - doubled.mean(0)).flatten(1))

    def agreement(step: Tensor) -> float:
        return float((edges(references, -step / 2) * edges(queries, step / 2)).sum())

    offset = references.new_zeros(3)
    for size in (1, 0.5, 0.25, 0.125):
        for step in size * torch.eye(3).to(offset):
            offset = max(offset, offset - step, offset + step, key=agreement)
    return offset


def _contrast(logits: Tensor) -> Tensor:
    """The loss for finding the diagonal of ``[..., N, N]``, by rows and by columns."""
    return -(logits.log_softmax(-1) + logits.log_softmax(-2)).diagonal(0, -2, -1).mean() / 2


def _relight(images: Tensor) -> Tensor:
    """Weather that the training route may lack. Each image gets its own."""

    def draw() -> Tensor:
        return torch.rand(len(images), 1, 1, 1, device=images.device)

    def patches(rows: int, columns: int) -> Tensor:
        coarse = torch.randn(len(images), 1, rows, columns, device=images.device)
        return interpolate(coarse, images.shape[2:], mode="bilinear")

    # Snow changes which of two surfaces is the brighter, so the tone curve may fold over or be reversed.
    lit = images + 0.25 * draw() * (draw() < 0.6) * (images * (4 + 8 * draw()) + 6.3 * draw()).sin()
    lit = (lit.clamp(min=1e-3).log() * (draw() - 0.5).exp() + 0.2 * patches(3, 5)).exp()  # gamma and uneven light
    lit = torch.where(draw() < 0.1, 1 - lit, lit).clamp(0, 1)
    lit = lit * (1 - 0.5 * draw() * (draw() < 0.4) * (8 * patches(5, 7) - 3).sigmoid())  # shadows
    lit = lit.lerp((local_mean(lit, 17) + draw()) / 2, (draw() < 0.4) * (2 * patches(3, 4)).sigmoid())  # banks of fog
    lit = lit.lerp(lit.new_tensor(0.5), 0.5 * draw() ** 3) * (1 - 0.8 * draw() ** 3)  # haze and dusk
    return (lit + torch.randn_like(lit) / 400).clamp(0, 1)
