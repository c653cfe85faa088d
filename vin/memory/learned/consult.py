"""The keyframes of a view are retrieved, and warped into it."""

from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import PinholeCamera, PoseTW
from vin.memory.learned.change import freshness
from vin.memory.learned.cues import Warps, guides
from vin.memory.learned.fused import Fused
from vin.memory.learned.grids import Size, like, size_of, working_size
from vin.memory.learned.keyframes import cameras_of, depth_of
from vin.memory.learned.kriging import blend_prior, krige
from vin.memory.learned.proxy import proxy_depth
from vin.memory.learned.register import register
from vin.memory.learned.retrieve import Retriever
from vin.memory.learned.scene import Questions, Scene
from vin.memory.learned.warp import Sources
from vin.memory.records import Context
from vin.modules.filters import resize, sample
from vin.modules.table import Table, align, take_rows


class Consulted(NamedTuple):
    """The keyframes of views whose two batch axes are flattened."""

    rows: Table
    sources: Sources
    cues: Tensor
    log_prob: Tensor


def consult(retriever: Retriever, scene: Scene, questions: Questions, fused: Fused, count: int) -> Consulted:
    """The ``count`` keyframes that show each view best, where the ``fused`` cells put its surfaces."""
    table, camera = scene.keyframes.table, questions.camera
    from_view = PoseTW(table["pose"]).inverse()[:, None] @ questions.map_from_target[:, :, None]
    known, inverse_depth = questions.knows(table), fused.inverse_depth[:, :, 0]
    retrieved = retriever.choose(table, known, from_view, scene.camera, inverse_depth, camera, count)
    # What fills an unused slot must not depend on the frames that a question may not know.
    paged = (name for name in scene.keyframes.pages[0] if name != "grey")
    rows = scene.keyframes.take(retrieved.row, *paged).keep(retrieved.mask)
    rows = rows.map(lambda x: x.where(align(retrieved.mask, x), x.new_zeros(())).flatten(0, 1))
    from_view = PoseTW(from_view.tensor().take_along_dim(retrieved.row[..., None], 2)).where(retrieved.mask)
    from_view, cues = from_view.reshape(-1, count), (retrieved.cues * retrieved.mask[..., None]).flatten(0, 1)
    directions = retriever.directions(from_view, rows.mask, inverse_depth.mean((2, 3)).flatten())
    cues = torch.cat([cues, directions], -1)

    height, width = like(questions.size, working_size(scene.keyframes.size("picture")))
    if isinstance(camera, PinholeCamera):
        camera = PinholeCamera(camera.intrinsics.flatten(0, 1)[:, None], camera.width, camera.height)
    depth, confidence = depth_of(rows)
    sources = Sources(
        depth,
        resize(freshness(rows["stale"]), size_of(depth)) * rows.mask[..., None, None],
        cameras_of(rows, scene.camera, size_of(depth)),
        from_view,
        camera.resized(width, height),
        confidence,
    )
    return Consulted(rows, sources, cues, retriever(cues, rows.mask))


def warp_keyframes(consulted: Consulted, fused: Fused, size: Size, appearance: str) -> tuple[Warps, dict[str, Tensor]]:
    """Into views of a ``size``; with what a blender and a context need of the warps, by name."""
    rows, sources, cues, log_prob = consulted
    _, cells, coverage = (x.flatten(0, 1) for x in fused)
    inverse_depth = proxy_depth(sources, log_prob.detach().exp(), cells, coverage)
    landing, pictures = sources.land(inverse_depth), rows["picture"]
    sight = sources.sight(landing, inverse_depth)
    with torch.no_grad():
        kriged = krige(sources.from_view, rows.mask, inverse_depth.mean((1, 2, 3, 4)))
        weight = align(blend_prior(log_prob, kriged)[:, :-1].exp(), sight.visible) * sight.visible
        weight = weight / weight.sum(1, keepdim=True).clamp_min(1e-20)
        grey = pictures if appearance == "rgb" else guides(pictures, False)
        grey = resize(grey.mean(2, keepdim=True), size_of(sources.depth))
        shift = register(sources, grey, weight, inverse_depth, landing.position)
    position = landing.position + shift
    fine = resize(position, like(size, size_of(pictures)), "linear")
    pictures = sample(pictures, fine, "bilinear" if appearance == "labels" else "bicubic")
    found = {"pictures": pictures, "position": position, "visible": sight.visible[:, :, 0], "kriged": kriged}
    found |= {"retrieval": cues, "retrieved": rows.mask, "log_prob": log_prob, "frame": rows["frame"]}
    # Registering makes the pictures agree, but would take the depth further from the truth.
    found |= {"from_view": sources.from_view.tensor(), "depth": 1 / inverse_depth[:, 0, 0]}
    return Warps(pictures, position, shift, sight, weight, inverse_depth), found


def as_context(
    retriever: Retriever, found: dict[str, Tensor], questions: Questions, count: int, is_colour: bool
) -> Context:
    """The first ``count`` of the keyframes that `warp_keyframes` has ``found``, best first."""
    names = "pictures", "position", "visible", "frame", "from_view", "retrieval", "retrieved"
    warped, position, visible, frame, from_view, cues, exists = (found[name][:, :count] for name in names)
    size, log_prob = questions.size, retriever(cues, exists)[:, :-1]
    inside = (resize(position, size, "linear").abs().amax(2, keepdim=True) <= 1) & align(exists, warped)
    warped = resize(warped, size, "bicubic").clamp(0, 1) if is_colour else resize(warped, size)
    poses = PoseTW(from_view).inverse().where(exists)
    context = Context(frame.where(exists, -1), poses, warped * inside, resize(visible, size), log_prob)
    order = log_prob.argsort(dim=1, descending=True, stable=True)
    return context.map(lambda x: take_rows(x, order).unflatten(0, questions.time.shape))
