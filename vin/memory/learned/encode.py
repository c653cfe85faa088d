"""Encode: frames become rows of the pending table, in the frame of the episode's first camera."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from vin.errors import InputError
from vin.geometry import Camera, PinholeCamera, PoseTW, rigid
from vin.geometry.solver import full_precision
from vin.memory.learned.change import thumbnails
from vin.memory.learned.grids import Size, at_most, resize_depth, size_of, spans, strided, working_size
from vin.memory.learned.measure import MEASUREMENT
from vin.memory.learned.settings import EncodeSettings
from vin.memory.records import Frames, check_shape
from vin.memory.state import MemoryState
from vin.modules.encoder import FeatureEncoder
from vin.modules.filters import resize
from vin.modules.flying_pixels import land_flying_pixels
from vin.modules.surface import estimate_surface, guess_missing
from vin.modules.surface_head import SurfaceHead
from vin.modules.table import Table

_THUMBNAIL = 192  # pixels


def find_home(frames: Frames, state: MemoryState) -> Tensor:
    """Odometry-from-home, ``[B, 12]``. The map's frame is the first camera's, whatever the odometry's is."""
    known, poses = state.contents.get("home"), frames.odom_from_camera
    if isinstance(known, Tensor) and (poses.shape[1] == 0 or state.frames_seen.all()):
        return known
    first = poses.take(frames.mask.byte().argmax(1, keepdim=True))[:, 0].tensor().detach()
    return first if not isinstance(known, Tensor) else first.where((state.frames_seen == 0)[:, None], known)


def finds_depth(frames: Frames, state: MemoryState) -> bool:
    """Whether the episode began without depth. In any other, a frame without it is one large hole."""
    if state.contents and "scale" not in state.contents:
        return False
    if not frames.has_depth and not (isinstance(frames.camera, PinholeCamera) and state.channels):
        raise InputError("depth: the frames have none, and it can be found only in the pictures of a PinholeCamera")
    if state.contents and frames.has_depth and frames.mask.shape[1]:
        raise InputError("depth: this state began without it, in a unit of its own; leave it out, or start a new state")
    return bool(state.contents) or not frames.has_depth


def home_matrix(home: Tensor) -> Tensor:
    return rigid.as_rigid(PoseTW(home).matrix().double()).matrix()


def untracked(poses: Tensor) -> dict[str, Tensor]:
    """The columns that the tracker fills in, for frames with these ``poses``."""
    nothing = poses.new_zeros(*poses.shape[:2], MEASUREMENT)
    return {"to_previous": nothing, "to_map": nothing, "reported": poses, "tracked": torch.ones_like(poses[..., 0])}


@dataclass(frozen=True)
class Encoding:
    """Turns frames into rows of the pending table.

    A row has the frame's pictures, and on the coarser point grid the surface and the features that cells are made
    of. For colour and latents those features are the appearance, whether the depth was measured, how squarely the
    surface faced the camera's axis and how bright the frame was; the learned ones come last.
    """

    settings: EncodeSettings
    encoder: nn.Module
    head: SurfaceHead | None
    dtype: torch.dtype

    def __call__(self, frames: Frames, home: Tensor, state: MemoryState) -> Table:
        pending, channels = state.contents.get("pending"), self.settings.channels
        if frames.mask.shape[1] == 0:
            assert isinstance(pending, Table)
            return pending.map(lambda x: x[:, :0])
        if frames.appearance.shape[2] != channels:
            raise ValueError(f"appearance: got {frames.appearance.shape[2]} channels; this memory has {channels}")
        points, fine, thumbnail = self._grids(frames, pending)
        picture, given = frames.appearance.to(self.dtype), frames.depth.to(self.dtype)
        depth, camera = resize_depth(given, fine), frames.camera.to(self.dtype)
        if size_of(given) < fine:  # the steps that enlarging leaves would look like flying pixels
            depth = resize_depth(land_flying_pixels(given, frames.depth_camera), fine) if fine[0] > 1 else depth
        elif fine[0] > 1:
            depth = land_flying_pixels(depth, camera.resized(fine[1], fine[0]))
        colour = picture if self.settings.appearance == "rgb" else frames.colour
        odometry = rigid.as_rigid(
            rigid.invert(home_matrix(home))[:, None] @ frames.odom_from_camera.matrix().double()
        ).tensor()
        odometry = odometry.where(frames.mask[..., None], 0).to(self.dtype)
        columns = {"odometry": odometry, "pose": odometry, **untracked(odometry)}
        columns["frame"] = (state.frames_seen[:, None] + frames.mask.cumsum(1) - 1) * frames.mask
        columns |= {"picture": picture, "picture_depth": depth, "thumbnail": thumbnails(depth, colour, thumbnail)}
        if colour is not None and colour is not picture:
            columns["grey"] = resize(colour.to(self.dtype).mean(2), fine)
        if finds_depth(frames, state):
            columns["confidence"] = torch.zeros_like(depth)
        elif self.settings.keeps_appearance and isinstance(camera, PinholeCamera):
            columns["swept"] = depth.new_zeros(*frames.mask.shape, *points)
        camera = camera.resized(points[1], points[0])
        if isinstance(camera, PinholeCamera):
            columns["intrinsics"] = camera.intrinsics
        is_finer = points[0] > fine[0] or points[1] > fine[1]
        sharpest = depth if not is_finer else given if fine[0] == 1 else land_flying_pixels(given, frames.depth_camera)
        return Table(columns | self.points(picture, sharpest, frames.depth_confidence, camera), frames.mask)

    def points(
        self, picture: Tensor, depth: Tensor, confidence: Tensor | None, camera: Camera, guess: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The columns that cells are made of, on the grid of ``camera``, from images on any grids.

        Pixels without ``depth`` take that of ``guess``, or of their surroundings.
        """
        parts = []
        for span in spans(depth, (camera.height, camera.width)):
            sure, guessed = (None if x is None else x[:, span] for x in (confidence, guess))
            parts.append(self._points(picture[:, span], depth[:, span], sure, camera[:, span], guessed))
        return parts[0] if len(parts) == 1 else {name: torch.cat([x[name] for x in parts], 1) for name in parts[0]}

    def _points(
        self, picture: Tensor, depth: Tensor, confidence: Tensor | None, camera: Camera, guess: Tensor | None
    ) -> dict[str, Tensor]:
        size = camera.height, camera.width
        depth = resize_depth(depth, size)
        with full_precision(depth):
            surface = estimate_surface(depth, camera)
            if confidence is not None:
                confidence = interpolate(confidence.detach().to(depth), size, mode="nearest-exact")
                surface = surface._replace(noise=surface.noise / confidence.clamp(1e-3, 1).sqrt())
            if self.head is not None:
                surface = self.head(surface, picture, camera)
            if self.settings.keeps_appearance:
                surface = guess_missing(surface, None if guess is None else resize_depth(guess, size))
        features = self._features(picture.flatten(0, 1), depth.detach().flatten(0, 1)[:, None], surface.normal)
        return {**surface._asdict(), "features": features.movedim(1, -1).unflatten(0, depth.shape[:2])}

    def _features(self, picture: Tensor, depth: Tensor, normal: Tensor) -> Tensor:
        measured, size = (depth > 0).to(picture), size_of(depth)
        if self.settings.keeps_appearance:
            brightness = picture.mean((1, 2, 3), keepdim=True).expand_as(measured)
            kept = [resize(picture, size), measured, -normal[..., 2].view_as(measured), brightness]
            inputs = [*kept, (depth + 1 - measured).log() / 2]
        else:
            labels = interpolate(picture, size, mode="nearest-exact") if picture.shape[1] else measured[:, :0]
            kept, inputs = [], [labels, measured]
        learned = self.encoder(torch.cat(inputs, 1) if isinstance(self.encoder, FeatureEncoder) else picture)
        check_shape("what the encoder gave", learned.shape, (len(picture), self.settings.features, "H", "W"))
        return torch.cat([*kept, resize(learned.to(picture), size)], 1)

    def _grids(self, frames: Frames, pending: Tensor | Table | None) -> tuple[Size, Size, Size]:
        """Those of the points, of the keyframes' depth and of the thumbnails. An episode keeps the ones it began on."""
        if isinstance(pending, Table):
            has_colour = frames.colour is not None and self.settings.appearance != "rgb"
            if has_colour != ("grey" in pending.columns):
                raise ValueError("colour: give it with all the frames of an episode, or with none")
            return size_of(pending["depth"]), size_of(pending["picture_depth"]), size_of(pending["thumbnail"])
        picture, depth = size_of(frames.appearance), size_of(frames.depth)
        finest = max(picture[0], depth[0]), max(picture[1], depth[1])
        if self.settings.appearance == "latent" and self.settings.blender_widths:
            # Time and state follow the latents, however fine the depth is. Without a blender, cells are all there is.
            # Colour is kept finer only to find poses or depth by.
            is_spared = self.settings.trust_poses and frames.has_depth
            fine = working_size(picture if frames.colour is None or is_spared else size_of(frames.colour))
            thumbnail = strided(fine, 3) if frames.colour is None else strided(picture, 2)
            return at_most(picture, self.settings.points), fine, at_most(thumbnail, _THUMBNAIL)
        fine = working_size(picture if self.settings.appearance == "rgb" else finest)
        return at_most(finest, self.settings.points), fine, at_most(strided(fine, 3), _THUMBNAIL)
