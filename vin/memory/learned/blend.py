"""The warped keyframes and the fused cells become one picture."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vin.memory.learned.cues import OF_ALL, OF_EACH
from vin.memory.learned.grids import size_of, strided
from vin.memory.learned.kriging import blend_prior
from vin.memory.learned.retrieve import CUES as RETRIEVAL_CUES
from vin.modules.blender import Blender
from vin.modules.filters import resize, smooth

_FIRST_ERROR = 0.02
_FIRST_HEED = 0.05  # of the encoder's features, which mean nothing until it has been trained
_SIDES, _REACH = ((0, 1), (0, -1), (1, 0), (-1, 0)), 3  # pixels, of the taps of the last filter
_TAPS = 2 * len(_SIDES) + 1
_VIGNETTE, _LAMP = 0.05, 0.7  # the usual corrections to log brightness: without a lamp, and for its strength
_SHADING = 3  # pixels of the working grid, over which shading changes


class PictureBlender(nn.Module):
    """Has a `Blender` judge the candidates on the working grid, and carries out its verdict on the full pictures.

    Args:
        features: The cells' learned features, which it sees too.
        appearance: Colours also get an exposure and a shading, and labels stay a mixture of the candidates'.
    """

    def __init__(self, channels: int, features: int, appearance: str, widths: Sequence[int]) -> None:
        super().__init__()
        self.appearance = appearance
        self.corrections = [1, _TAPS, channels * (appearance == "rgb")]  # doubt, filter, offset
        self.blender = Blender(OF_EACH + RETRIEVAL_CUES + 3, OF_ALL + features, 4, sum(self.corrections), widths)

    def forward(self, drawn: dict[str, Tensor], log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """The appearance ``[N, C, H, W]`` and its uncertainty, from what was ``drawn`` and the retrieval's belief."""
        visible, pictures, fused, log_gain = (drawn[name] for name in ("visible", "pictures", "fused", "log_gain"))
        count, grid, size = visible.shape[1], size_of(visible), size_of(pictures)
        of_view = blend_prior(log_prob, drawn["kriged"])
        log_prior = (of_view[..., None, None] + pad((visible + 1e-20).log(), (0, 0, 0, 0, 0, 1))).log_softmax(1)
        steady = torch.stack([log_prob.clamp_min(-12) / 4, 3 * log_gain.mean((2, 3, 4))], -1)
        steady = torch.cat([pad(drawn["retrieval"][..., :RETRIEVAL_CUES], (0, 0, 0, 1)) / 3, steady], -1)
        cues = [
            drawn["cues"],
            steady[..., None, None].expand(-1, -1, -1, *grid),
            log_prior.clamp_min(-12)[:, :, None] / 4,
        ]
        shared = torch.cat([drawn["shared"], _FIRST_HEED * drawn["learned"]], 1)
        verdict = self.blender(torch.cat(cues, 2), shared, log_prior)
        brightness, undone, vote, shading = verdict.each.split(1, 2)
        doubt, taps, offset = verdict.overall.split(self.corrections, 1)

        weight, offset = verdict.weight[:, :, None], 0.05 * offset
        if self.appearance == "rgb":
            # The view takes the exposure of the candidates that the blender votes for.
            share = weight.detach().mean((3, 4), keepdim=True)
            vote = ((share + 1e-4).log() + 4 * vote.mean((3, 4), keepdim=True)).softmax(1)
            exposure = (log_gain - (vote * log_gain).sum(1, keepdim=True)) * (1 - undone)
            # Under a fixed light there is little to correct, and what was learned of lamps must not be applied.
            brightness = brightness * (_VIGNETTE + _LAMP * drawn["lamp"].clamp_max(0.5))[:, None, None, None, None]
            gain = (exposure + brightness + pad(drawn["relit"], (0, 0, 0, 0, 0, 0, 0, 1))).clamp(-2, 2).exp()
            # Shading is best averaged over many candidates, and detail taken from few.
            broad = ((weight + 1e-8).log() + 4 * shading).softmax(1) - weight
            broad = (broad * gain * torch.cat([resize(pictures, grid), fused[:, None]], 1)).sum(1)
            weight, offset = weight * gain, offset + resize(smooth(broad, strided(grid, _SHADING)), grid)
        rest = weight[:, count] * fused if self.appearance == "labels" else offset.addcmul(weight[:, count], fused)
        blend = (resize(weight[:, :count], size) * pictures).sum(1) + resize(rest, size)
        if self.appearance == "rgb":
            blend = _filtered(blend, resize(0.5 * taps, size))
        unseen = verdict.weight[:, count].detach()
        uncertainty = (_FIRST_ERROR + drawn["spread"] + 0.1 * unseen) * doubt[:, 0].clamp(-4, 4).exp()
        return blend, resize(uncertainty, size)


def _filtered(picture: Tensor, taps: Tensor) -> Tensor:
    """``picture`` ``[N, C, H, W]``, drawn by each pixel's ``taps`` towards its neighbours, or away from them."""
    (height, width), soft = size_of(picture), smooth(picture)
    around = [resize(smooth(soft, strided((height, width), 2 * _REACH)), (height, width))]
    for source, reach in ((picture, 1), (soft, _REACH)):
        padded = pad(source, (reach,) * 4, "replicate")
        corners = ((reach * (1 + down), reach * (1 + across)) for down, across in _SIDES)
        around += [padded[..., top : top + height, left : left + width] for top, left in corners]
    filtered = picture * (1 - taps.sum(1, keepdim=True))
    for tap, neighbour in zip(taps.split(1, 1), around, strict=True):
        filtered = filtered.addcmul(tap, neighbour)
    return filtered
