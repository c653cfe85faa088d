"""Multi-view stereo: depth from posed pictures. Nothing here is learned, and nothing passes a gradient."""

from vin.modules.stereo.fusion import fuse
from vin.modules.stereo.sweep import Estimate, sweep
from vin.modules.stereo.views import Views, choose_sources, separation

__all__ = ["Estimate", "Views", "choose_sources", "fuse", "separation", "sweep"]
