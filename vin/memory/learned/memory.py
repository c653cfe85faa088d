"""The method: encode, track, read; and at every commit recognise, align and write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vin.geometry import Camera, PoseTW, yaw_pose
from vin.geometry.solver import full_precision
from vin.memory.base import Memory, Step, collect, select
from vin.memory.learned.chunk import Chunk, carry, level
from vin.memory.learned.closure import Closer
from vin.memory.learned.committed import Committed
from vin.memory.learned.depth_model import is_metric
from vin.memory.learned.edges import link_step
from vin.memory.learned.encoding import encode, find_home
from vin.memory.learned.odometry import OdometryModel
from vin.memory.learned.reading import Reader
from vin.memory.learned.schedule import Schedule
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.settings import HEADS, check_settings
from vin.memory.learned.tracking import Matcher, Track, Tracker
from vin.memory.learned.unwarp import LEFT_OVER, unwarp
from vin.memory.learned.writing import Writer
from vin.memory.records import Frames, Queries, View
from vin.memory.state import MemoryState
from vin.modules.cells import measured_cells, move
from vin.modules.encoder import FeatureEncoder, PlaceEncoder
from vin.modules.head import Head
from vin.modules.surface_head import SurfaceHead
from vin.modules.table import Table, take_rows

_DESCRIPTOR, _VARIANTS = 12, 1
_RECOGNITION_WEIGHT = 0.01
_REACHABLE = 12.0  # tolerances; if a smaller misfit at a return is drift, tracking will meet it and take over


class MapPoints(NamedTuple):
    points: Tensor  # [B, N, 3], in the frame of the state's pose
    mask: Tensor  # [B, N]


class LearnedMemory(Memory):
    """Writes features where they were seen, and reads them by splatting at the pose asked about.

    Args:
        channels: Of the appearance.
        appearance: ``labels`` (one-hot), ``rgb``, ``latent`` or ``none``.
        cell_size: Metres between cells; surfaces seen only from afar get coarser ones.
        trust_poses: Take the odometry as exact, with no tracking and no loop closure.
        features: Learned numbers per cell. Colour and latents are stored too, as they are.
        decoder_widths: The decoder's channels at each of its scales.
        samples: Splatted samples per column.
        softness: The relative depth over which the read blends surfaces; more suits poses that fit loosely.
        lmax: The degree of the harmonics that record where a cell was seen from; 0 for none.
        chunk: The most frames from one commit to the next.
        commit_motion: Metres plus radians after which a commit comes sooner, so that tracking keeps enough overlap.
        place_spacing: Metres plus radians within which a place is reused.
        local_radius: Metres along the graph within which cells are tracked against and written to. Further ones
            need a verified closure first.
        matches: The most cells that a frame is aligned with.
        constant_heads: Those of `HEADS` that are trained constants in place of networks.
        recognise: Let the place head propose closures.
        gauge_start: Start closures from the two-view gauge.
        pose_graph: Spread a closure over the graph. Otherwise only the nearest places move.
        erase: Let rays remove what they pass through.
        closure_overlap: The share of a view that the old map must explain for a closure. With more, closures come later
            and are more exact, and some never come.
        pose_tolerance: Metres. Odometry that on average fits the map this closely, as a SLAM system's output does,
            is taken as it is; a radian counts as 3 m. With 0, every frame is tracked.
        surface_widths: The channels at each scale of the network that mends noisy depth; by default there is none.
        sharpener_widths: The same for the network that sharpens colour or latents from a finer splat.
        even_exposure: Scale each RGB frame towards the map's colours before it is written.
        track_colour: Align RGB frames by their brightness as well as their depth.
        momentum: Expect each step to be like the one before, as far as the walk has been smooth.
        ranger_width: The width of the network that chooses where a scan's rays end; by default there is none.
        temper: Where the map has foretold RGB frames badly, soften its views and follow the automatic exposure.

    >>> from vin.geometry import PinholeCamera
    >>> memory = LearnedMemory(channels=3, appearance="rgb", trust_poses=True)
    >>> camera, poses = PinholeCamera.from_fov(1.0, 16, 12), PoseTW.identity(1, 2)
    >>> state = memory.observe(None, Frames(torch.rand(1, 2, 3, 12, 16), torch.ones(1, 2, 12, 16), camera, poses))
    >>> memory.predict(state, poses[:, :1]).appearance.shape
    torch.Size([1, 1, 3, 12, 16])
    """

    def __init__(
        self,
        channels: int = 3,
        appearance: str = "rgb",
        cell_size: float = 0.05,
        trust_poses: bool = False,
        features: int = 4,
        decoder_widths: Sequence[int] = (32, 48, 64),
        samples: int = 1,
        softness: float = 0.02,
        lmax: int = 1,
        chunk: int = 8,
        commit_motion: float = 1.2,
        place_spacing: float = 1.0,
        local_radius: float = 10.0,
        matches: int = 1024,
        constant_heads: Sequence[str] = ("odometry", "edge", "erase"),
        recognise: bool = True,
        gauge_start: bool = True,
        pose_graph: bool = True,
        erase: bool = True,
        closure_overlap: float = 0.4,
        pose_tolerance: float = 0.0,
        surface_widths: Sequence[int] = (),
        sharpener_widths: Sequence[int] = (),
        even_exposure: bool = False,
        track_colour: bool = False,
        momentum: bool = False,
        ranger_width: int = 0,
        temper: bool = False,
    ) -> None:
        super().__init__()
        check_settings(self.settings)
        self.channels, self.appearance, self.trust_poses, self.chunk = channels, appearance, trust_poses, chunk
        # Trusted poses need no fresh map to track against, and no closure to line up with an old one.
        self.commit_motion, self.local_radius = (math.inf,) * 2 if trust_poses else (commit_motion, local_radius)
        self.place_spacing = place_spacing
        self.recognise, self.pose_graph = recognise, pose_graph
        learned = {name: name not in constant_heads for name in HEADS}
        self.encoder = FeatureEncoder(channels, features, keep_input=appearance in ("rgb", "latent"))
        self.measured_at = channels if self.encoder.keep_input else None
        stored = self.encoder.out_channels
        self.place_encoder = PlaceEncoder(stored, _DESCRIPTOR)
        matcher, odometry = Matcher(learned["match"]), OdometryModel(learned["odometry"], momentum)
        self.tracker = Tracker(
            matcher, odometry, matches, pose_tolerance, appearance == "labels", channels * track_colour
        )
        self.step_edge = Head(3, 2, learned["edge"])
        self.closer = Closer(matches, local_radius, closure_overlap, gauge_start, learned["edge"])
        self.writer = Writer(
            cell_size,
            lmax,
            erase,
            even_exposure,
            learned["write"],
            learned["erase"],
            self.measured_at,
            ranger_width > 0,
        )
        self.reader = Reader(
            stored,
            channels,
            appearance,
            self.measured_at,
            cell_size,
            lmax,
            samples,
            softness,
            decoder_widths,
            sharpener_widths,
            ranger_width,
            temper,
            learned["shape"],
        )
        self.surface = SurfaceHead(channels, surface_widths) if surface_widths else None

    def forward(self, frames: Frames, queries: Queries | None = None, state: MemoryState | None = None) -> Step:
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return super().forward(frames, queries, state)
        # Thousands of small operations run a quarter faster without autograd's bookkeeping.
        with torch.inference_mode():
            step = super().forward(frames, queries, state)
        return Step(step.view.map(_usable), step.state._map(_usable), PoseTW(_usable(step.poses.tensor())), step.losses)

    def run(self, frames: Frames, queries: Queries, state: MemoryState) -> Step:
        assert queries.camera is not None
        home = find_home(frames, state)
        arriving = encode(self.encoder, self.surface, frames, home, state)
        with full_precision(home):
            committed, pending = self._open(state, arriving)
            schedule = Schedule(
                pending, arriving, committed.odometry, state.frames_seen > 0, self.chunk, self.commit_motion
            )
            asked_in, asked_at = schedule.locate(schedule.moments.gather(1, queries.after + 1))
            asked = set(asked_in.unique().tolist())
            believed, renderings = [], []
            recognition: list[Tensor] = []
            for index in range(schedule.chunks):
                rows = schedule.chunk(index)
                chunk = Chunk.of(rows, state.camera, self.measured_at)
                track = self._track(
                    committed, chunk, rows, moved=arriving.rows > 0, commits=index < schedule.chunks - 1
                )
                believed.append(PoseTW.cat([committed.pose[:, None], track.causal], 1))
                if index in asked:
                    slots, due = select(asked_in == index)
                    time = asked_at.gather(1, slots) * due
                    target = believed[-1].take(time) @ queries.current_from_target.take(slots).to(committed.pose.dtype)
                    drawn = self._render(committed, chunk, track, time, target, queries.camera.take(slots))
                    renderings.append((slots, due, drawn))
                if index in schedule.last_chunks:
                    rows = rows.update(pose=track.causal.tensor(), scale=track.scale)
                    is_first = index == min(schedule.last_chunks)
                    pending = rows if is_first else rows.where(schedule.last_chunk == index, pending)
                if index < schedule.chunks - 1:
                    odometry, items = PoseTW(rows["odometry"][:, -1]), index < schedule.last_chunk
                    committed = self._commit(committed, chunk, odometry, track, items, recognition)
            poses = carry(home, PoseTW.cat(believed, 1).take(schedule.moments).to(home.dtype))
            contents = committed.contents(None if schedule.chunks > 1 else state.contents.get("cells"))

        view = collect(renderings, queries, state)
        if renderings:
            view = self.reader(view.appearance, queries.camera, view.features)
        losses = {"recognition": _RECOGNITION_WEIGHT * torch.stack(recognition).mean()} if recognition else {}
        contents = {**contents, "pending": pending.compact(1), "home": home}
        return Step(view, replace(state, contents=contents, pose=poses[:, -1]), poses[:, 1:], losses)

    def map_points(self, state: MemoryState) -> MapPoints:
        """Where the committed cells are."""
        cells, home = Committed.of(state.contents).cells, state.contents["home"]
        assert isinstance(home, Tensor)
        return MapPoints(yaw_pose.transform(home[:, None], cells["position"].to(home)), cells.mask)

    def _open(self, state: MemoryState, arriving: Table) -> tuple[Committed, Table]:
        if state.contents:
            pending = state.contents["pending"]
            assert isinstance(pending, Table)
            committed = Committed.of(state.contents)
            return replace(committed, cells=self.writer.adopt(committed.cells)), pending
        pending = arriving.map(lambda x: torch.zeros_like(x[:, :1]))
        cells = self.writer.as_cells(
            Chunk.of(pending, state.camera, self.measured_at),
            PoseTW(pending["pose"]),
            state.frames_seen,
        )
        return Committed.empty(cells.map(lambda x: torch.zeros_like(x[:, :1])), (_VARIANTS, _DESCRIPTOR)), pending

    def _track(self, committed: Committed, chunk: Chunk, rows: Table, moved: bool, commits: bool) -> Track:
        guess = carry(committed.correction, PoseTW(rows["odometry"])) if moved else PoseTW(rows["pose"])
        if self.trust_poses or not moved or rows.rows == 0:
            return Track(guess, guess, rows["scale"], torch.zeros_like(rows.mask), committed.belief)
        cells = committed.cells.keep(committed.atlas.near(self.local_radius).gather(1, committed.cells["owner"]))
        belief = committed.belief.primed(sensor_of(chunk.camera))
        return self.tracker(
            measured_cells(cells, self.measured_at), chunk.warped(belief.warp), guess, committed.pose, belief, commits
        )

    def _render(
        self, committed: Committed, chunk: Chunk, track: Track, time: Tensor, target: PoseTW, camera: Camera
    ) -> View:
        """Splat the committed cells and, for each question, the pending frames that it may know."""
        cells, known = committed.cells, int(time.max())
        birth = torch.zeros_like(cells["size"])
        if known:
            scale = track.scale[:, :known, None] * ~is_metric(committed.belief)[:, None, None]
            chunk = chunk[:, :known].scaled(scale.exp())
            fresh = self.writer.as_cells(chunk, track.causal[:, :known], committed.atlas.current)
            born = 1 + torch.arange(fresh.rows, device=time.device) // (fresh.rows // known)
            cells, birth = cells.append(fresh), torch.cat([birth, born.to(birth).expand(len(birth), -1)], 1)
        return self.reader.render(cells, birth, time.to(birth), target, camera.to(birth.dtype), committed.belief)

    def _commit(
        self, before: Committed, chunk: Chunk, odometry: PoseTW, track: Track, items: Tensor, recognition: list[Tensor]
    ) -> Committed:
        """Find the place, close a loop if there is one, and write the chunk, for ``items`` ``[B]``."""
        cells, poses = before.cells, track.smoothed
        metric = is_metric(track.belief)
        if not metric.all():
            factor = unwarp(chunk, poses, self.tracker.colours).masked_fill(metric[:, None, None], 1.0)
            chunk = chunk.scaled(factor).warped(LEFT_OVER * track.belief.warp * ~metric)
        # After a kidnap only the last frame is written: it starts a new stretch, which a closure will join up.
        lost = track.lost[:, -1] & items
        is_last = torch.arange(chunk.mask.shape[1], device=items.device) == chunk.mask.shape[1] - 1
        chunk = chunk.keep(items[:, None] & (is_last | ~lost[:, None]))
        last = chunk.image(-1)
        descriptor = self.place_encoder(last.depth, last.normal, last.features)
        if self.training and self.recognise:
            recognition.append(self.closer.recognition_loss(before.atlas, descriptor, level(poses[:, -1]), items))
        reusable = before.atlas.near(self.local_radius) & ~lost[:, None]
        atlas = before.atlas.visit(level(poses[:, -1]), descriptor, items, reusable, self.place_spacing)
        moved = items & before.atlas.places.mask.any(1) & (atlas.current != before.atlas.current)
        if moved.any():
            atlas = link_step(atlas, before.atlas.current, moved, lost, track.belief, self.step_edge)
            atlas = atlas if self.trust_poses else atlas.surveyed()

        if not self.trust_poses:
            proposing = descriptor if self.recognise else None
            is_taken = self.tracker.takes_odometry(track.belief, sensor_of(chunk.camera))
            closed = self.closer(
                atlas,
                measured_cells(cells, self.measured_at),
                chunk.warped(track.belief.warp).keep(metric[:, None]),
                poses,
                proposing,
                self.tracker.matcher,
                track.belief.warp,
                _REACHABLE * self.tracker.tolerance * is_taken,
                self.pose_graph,
            )
            if closed is not None:
                bent = yaw_pose.compose(closed.places["anchor"], yaw_pose.invert(atlas.places["anchor"]))
                cells, atlas = move(cells, take_rows(bent, cells["owner"])), closed
                poses = carry(take_rows(bent, atlas.current), poses)

        local = cells.mask & atlas.near(self.local_radius).gather(1, cells["owner"])
        cells, record = self.writer(cells, local, chunk, poses, atlas.current, track.belief.record)
        correction = before.correction
        if not self.trust_poses:
            correction = yaw_pose.compose(level(poses[:, -1]), yaw_pose.invert(level(odometry)))
        belief = track.belief._replace(covariance=track.belief.covariance * ~lost[:, None, None], record=record)
        return Committed(cells, atlas, poses[:, -1], correction, belief).where(items, before)


def _usable(values: Tensor) -> Tensor:
    """A tensor that may later take part in training."""
    return values.clone() if values.is_inference() else values
