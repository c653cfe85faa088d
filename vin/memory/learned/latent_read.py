"""The read of latents. They are not warped: their blender takes them as they were stored, with where they fall."""

import torch
from torch import Tensor, nn

from vin.memory.learned.consult import consult
from vin.memory.learned.fused import Fused
from vin.memory.learned.grids import like
from vin.memory.learned.latent_blend import LatentBlender, describe_latents
from vin.memory.learned.proxy import proxy_depth
from vin.memory.learned.read import Reader
from vin.memory.learned.scene import Questions, Scene
from vin.memory.learned.settings import ReadSettings
from vin.memory.learned.warp import Sight
from vin.modules.filters import resize


class LatentReader(Reader):
    def _blender(self, settings: ReadSettings) -> nn.Module:
        return LatentBlender(self.channels, self.learned, settings.blender_widths)

    def _candidates(
        self, scene: Scene, questions: Questions, fused: Fused, appearance: Tensor
    ) -> tuple[dict[str, Tensor], Sight]:
        rows, sources, retrieval, log_prob = consult(self.retriever, scene, questions, fused, self.views)
        (_, cells, coverage), prior = (x.flatten(0, 1) for x in fused), log_prob.detach().exp()
        inverse_depth = proxy_depth(sources, prior, cells, coverage)
        landing = sources.land(inverse_depth)
        size = like(questions.size, scene.keyframes.size("picture"))
        sight = Sight(*(resize(x, size) for x in sources.sight(landing, inverse_depth)))
        # The latents at a keyframe's border also tell of those beyond it.
        within = landing._replace(position=landing.position.clamp(-1, 1))
        visible = resize(sources.sight(within, inverse_depth).visible, size)
        further = resize(landing.ratio, size).log().clamp(-2, 2)
        cues = torch.cat([sight.visible, (10 * sight.behind).tanh(), sight.measured, further], 2)
        position = resize(landing.position, size, "linear")
        drawn = describe_latents(rows["picture"], position, visible * prior[:, :-1, None, None, None].sqrt(), cues)
        drawn |= {"visible": visible, "retrieval": retrieval, "log_prob": log_prob}
        return drawn | {"depth": 1 / inverse_depth[:, 0, 0]}, sight
