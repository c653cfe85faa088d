"""The settings and weights of a learned memory of format versions 1 to 4 become today's."""

from typing import Any

from vin.memory.learned.retrieve import Retriever

_DROPPED = ("sharpener_widths", "even_exposure", "temper", "retoucher_widths", "plain_share")
_EVERY_POINT, _SPARSE = 2**24, 16.0


def upgrade_memory(saved: dict[str, Any]) -> dict[str, Any]:
    """The entries of a stored memory. Only those of a learned one change."""
    settings, weights = saved["settings"], saved["weights"]
    if "reader.decoder.net.out.bias" not in weights:
        return saved
    settings = {name: x for name, x in settings.items() if name not in _DROPPED}
    settings |= {"points": _EVERY_POINT, "keyframe_spacing": _SPARSE, "blender_widths": ()}
    weights = {name.replace("reader.", "reader.fused.", 1): x for name, x in weights.items()}
    weights |= Retriever().state_dict(prefix="reader.retriever.")
    return saved | {"settings": settings, "weights": weights}
