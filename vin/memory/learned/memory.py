"""The method: encode, track, read; and at every commit recognise, align and write."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from vin.geometry import Camera, PinholeCamera, PoseTW, yaw_pose
from vin.geometry.solver import full_precision
from vin.memory.base import Memory, Step, checked_call, collect, question_order, select
from vin.memory.learned.chunk import Chunk, carry
from vin.memory.learned.closure import Closer
from vin.memory.learned.commit import commit
from vin.memory.learned.committed import Committed
from vin.memory.learned.depth_model import is_metric
from vin.memory.learned.encoding import encode, find_home
from vin.memory.learned.odometry import OdometryModel
from vin.memory.learned.reading import Reader
from vin.memory.learned.schedule import Schedule
from vin.memory.learned.sensors import sensor_of
from vin.memory.learned.settings import HEADS, check_settings
from vin.memory.learned.snapshots import no_snapshots
from vin.memory.learned.streaming import PostponedState, draft_of, quickly
from vin.memory.learned.tracking import Matcher, Track, Tracker
from vin.memory.learned.writing import Writer
from vin.memory.records import Frames, Queries, View
from vin.memory.state import MemoryState
from vin.modules.cells import measured_cells
from vin.modules.encoder import FeatureEncoder, PlaceEncoder
from vin.modules.head import Head
from vin.modules.surface_head import SurfaceHead
from vin.modules.table import Table, take_rows

_DESCRIPTOR, _VARIANTS = 12, 1
_RECOGNITION_WEIGHT = 0.01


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
        retoucher_widths: The channels at each scale of the network that consults RGB pictures kept along the way.
        follow_curves: In strips and scans, trust the curvature: carry normals along it, and pool it over a few columns.
        plain_share: How far an RGB view falls back on the cells' own colours, where tracked frames fit the map loosely.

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
        retoucher_widths: Sequence[int] = (),
        follow_curves: bool = False,
        plain_share: float = 0.0,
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
            bool(sharpener_widths or retoucher_widths or even_exposure or temper or plain_share),
            follow_curves,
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
            retoucher_widths,
            ranger_width,
            temper,
            plain_share,
            follow_curves,
            learned["shape"],
        )
        self.surface = SurfaceHead(channels, surface_widths) if surface_widths else None

    def forward(self, frames: Frames, queries: Queries | None = None, state: MemoryState | None = None) -> Step:
        state = draft_of(state) if frames.mask.shape[1] else state
        return quickly(partial(checked_call, self, self.run, frames, queries, state))

    def observe(self, state: MemoryState | None, frames: Frames) -> MemoryState:
        is_watched = type(self) is not LearnedMemory or self._forward_hooks or self._forward_pre_hooks
        if is_watched or torch.is_grad_enabled() or self.trust_poses or frames.mask.shape[1] != 1:
            return super().observe(state, frames)
        step = quickly(partial(checked_call, self, partial(self.run, postpone=True), frames, None, draft_of(state)))
        # The weights may change or move before anyone asks.
        weights = {name: x.clone() for name, x in self.tracker.named_parameters()}
        return PostponedState.of(step.state, partial(self._track_pending, weights))

    def run(self, frames: Frames, queries: Queries, state: MemoryState, postpone: bool = False) -> Step:
        """With ``postpone``, frames that bring no commit only join the pending ones."""
        assert queries.camera is not None
        home = find_home(frames, state)
        arriving = encode(self.encoder, self.surface, frames, home, state)
        with full_precision(home):
            committed, pending = self._open(state, arriving)
            schedule = Schedule(
                pending, arriving, committed.odometry, state.frames_seen > 0, self.chunk, self.commit_motion
            )
            if postpone and schedule.chunks == 1 and state.contents:
                queued = {**state.contents, "pending": schedule.chunk(0).compact(1), "home": home}
                return Step(collect([], queries, state), replace(state, contents=queued), frames.odom_from_camera)
            asked_in, asked_at = schedule.locate(schedule.moments.gather(1, queries.after + 1))
            asked = set(asked_in.unique().tolist())
            believed, renderings = [], []
            recognition: list[Tensor] = []
            for index in range(schedule.chunks):
                rows = schedule.chunk(index)
                commits = index < schedule.chunks - 1
                chunk = Chunk.of(rows, state.camera, self.measured_at)
                track = self._track(self.tracker, committed, chunk, rows, arriving.rows > 0, commits)
                believed.append(PoseTW.cat([committed.pose[:, None], track.causal], 1))
                if index in asked:
                    slots, due = select(asked_in == index)
                    time = asked_at.gather(1, slots) * due
                    target = believed[-1].take(time) @ queries.current_from_target.take(slots).to(committed.pose.dtype)
                    drawn = self._render(committed, chunk, track, time, target, queries.camera.take(slots))
                    renderings.append((slots, due, drawn))
                if index in schedule.last_chunks:
                    rows = _tracked(rows, track)
                    is_first = index == min(schedule.last_chunks)
                    pending = rows if is_first else rows.where(schedule.last_chunk == index, pending)
                if commits:
                    odometry, items = PoseTW(rows["odometry"][:, -1]), index < schedule.last_chunk
                    committed = commit(self, committed, chunk, odometry, track, items, recognition)
            poses = carry(home, PoseTW.cat(believed, 1).take(schedule.moments).to(home.dtype))
            contents = committed.contents(None if schedule.chunks > 1 else state.contents.get("cells"))

        view = self._decode(renderings, queries) if renderings else collect([], queries, state)
        losses = {"recognition": _RECOGNITION_WEIGHT * torch.stack(recognition).mean()} if recognition else {}
        contents = {**contents, "pending": pending.compact(1), "home": home}
        return Step(view, replace(state, contents=contents, pose=poses[:, -1]), poses[:, 1:], losses)

    def map_points(self, state: MemoryState) -> MapPoints:
        """Where the committed cells are."""
        cells, home = Committed.of(state.contents).cells, state.contents["home"]
        assert isinstance(home, Tensor)
        return MapPoints(yaw_pose.transform(home[:, None], cells["position"].to(home)), cells.mask)

    def _open(self, state: MemoryState, arriving: Table) -> tuple[Committed, Table]:
        pending = state.contents["pending"] if state.contents else arriving.map(lambda x: torch.zeros_like(x[:, :1]))
        assert isinstance(pending, Table)
        if state.contents:
            committed = Committed.of(state.contents)
        else:
            chunk = Chunk.of(pending, state.camera, self.measured_at)
            cells = self.writer.as_cells(chunk, PoseTW(pending["pose"]), state.frames_seen)
            committed = Committed.empty(cells.map(lambda x: torch.zeros_like(x[:, :1])), (_VARIANTS, _DESCRIPTOR))
        has_snapshots = self.reader.retoucher is not None and isinstance(state.camera, PinholeCamera)
        snapshots = committed.snapshots or no_snapshots(pending["depth"]) if has_snapshots else None
        return replace(committed, cells=self.writer.adopt(committed.cells), snapshots=snapshots), pending

    def _track_pending(self, weights: dict[str, Tensor], draft: MemoryState) -> MemoryState:
        pending, home = draft.contents["pending"], draft.contents["home"]
        assert isinstance(pending, Table) and isinstance(home, Tensor)
        if not pending.mask.any():
            return draft

        def finish() -> MemoryState:
            committed, chunk = Committed.of(draft.contents), Chunk.of(pending, draft.camera, self.measured_at)
            track = self._track(lambda *x: functional_call(self.tracker, weights, x), committed, chunk, pending)
            believed = PoseTW.cat([committed.pose[:, None], track.causal], 1).take(pending.mask.sum(1, keepdim=True))
            poses, tracked = carry(home, believed.to(home.dtype)), _tracked(pending, track)
            return replace(draft, contents={**draft.contents, "pending": tracked}, pose=poses[:, 0])

        with torch.no_grad(), full_precision(home):
            return quickly(finish)

    def _track(
        self,
        tracker: Callable[..., Track],
        committed: Committed,
        chunk: Chunk,
        rows: Table,
        moved: bool = True,
        commits: bool = False,
    ) -> Track:
        guess = carry(committed.correction, PoseTW(rows["odometry"])) if moved else PoseTW(rows["pose"])
        if self.trust_poses or not moved or rows.rows == 0:
            return Track(guess, guess, rows["scale"], torch.zeros_like(rows.mask), committed.belief)
        cells = committed.cells.keep(committed.atlas.near(self.local_radius).gather(1, committed.cells["owner"]))
        belief = committed.belief.primed(sensor_of(chunk.camera))
        return tracker(
            measured_cells(cells, self.measured_at), chunk.warped(belief.warp), guess, committed.pose, belief, commits
        )

    def _render(
        self, committed: Committed, chunk: Chunk, track: Track, time: Tensor, target: PoseTW, camera: Camera
    ) -> dict[str, Tensor]:
        """Splat the committed cells and, for each question, the pending frames that it may know."""
        cells, known = committed.cells, int(time.max())
        birth = torch.zeros_like(cells["size"])
        if known:
            scale = track.scale[:, :known, None] * ~is_metric(committed.belief)[:, None, None]
            chunk = chunk[:, :known].scaled(scale.exp())
            fresh = self.writer.as_cells(chunk, track.causal[:, :known], committed.atlas.current)
            born = 1 + torch.arange(fresh.rows, device=time.device) // (fresh.rows // known)
            cells, birth = cells.append(fresh), torch.cat([birth, born.to(birth).expand(len(birth), -1)], 1)
        return self.reader.render(cells, birth, time.to(birth), target, camera.to(birth.dtype), committed)

    def _decode(self, renderings: list[tuple[Tensor, Tensor, dict[str, Tensor]]], queries: Queries) -> View:
        slots, due, drawn = zip(*renderings, strict=True)
        order = question_order(slots, due, queries)
        joined = {name: take_rows(torch.cat([x[name] for x in drawn], 1), order) for name in drawn[0]}
        return self.reader(joined, queries.camera)


def _tracked(rows: Table, track: Track) -> Table:
    return rows.update(pose=track.causal.tensor(), scale=track.scale)
