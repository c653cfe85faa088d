"""The method.

=========  ========================================================================================  ==================
Encode     A frame becomes pictures, and points with features. Missing depth comes from a sweep.     `encode`, `depth`
Track      One solver finds six degrees of freedom from surface, appearance and odometry.            `track`
Recognise  At a commit, stored keyframes are scored against the frames.                              `recognise`
Align      Soft matches give a start, the solver refines it, and a verifier weighs the new edge.     `close`
Write      Points fuse into cells, rays erase, and new views are kept as keyframes.                  `write`
Retrieve   Keyframes are scored for a question.                                                      `retrieve`
Read       The cells are splatted, the keyframes are warped, and one network blends them.            `read`
=========  ========================================================================================  ==================

Frames are handled in parallel within a chunk, and chunks one after another; `commit` ends each.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vin.errors import InputError
from vin.geometry import PoseTW, rigid
from vin.geometry.solver import full_precision
from vin.memory.base import Memory, Step, checked_call
from vin.memory.building import construct
from vin.memory.learned.answers import Answers
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.close import Closer
from vin.memory.learned.commit import commit
from vin.memory.learned.depth import Depths, keyframe_depths
from vin.memory.learned.doubt import is_right
from vin.memory.learned.encode import Encoding, find_home, finds_depth, home_matrix
from vin.memory.learned.export import MapPoints, Trajectory, cell_points, keyframe_points, trajectory
from vin.memory.learned.handover import take_over
from vin.memory.learned.keyframes import Keyframes
from vin.memory.learned.latent_read import LatentReader
from vin.memory.learned.read import Reader
from vin.memory.learned.recognise import redescribed
from vin.memory.learned.resume import begun, find_origin, resumed, resumed_at, visit_contents
from vin.memory.learned.schedule import Schedule
from vin.memory.learned.settings import (
    ClosureSettings,
    EncodeSettings,
    ReadSettings,
    TrackSettings,
    WriteSettings,
    resolved,
)
from vin.memory.learned.state import Committed
from vin.memory.learned.steps import are_measured, measure_steps
from vin.memory.learned.streaming import quickly
from vin.memory.learned.track import Track, Tracker
from vin.memory.learned.trial import as_read
from vin.memory.learned.write import Writer
from vin.memory.migration.states import upgrade_state
from vin.memory.records import Frames, Queries
from vin.memory.state import MemoryState
from vin.modules.encoder import FeatureEncoder
from vin.modules.head import Head
from vin.modules.surface_head import SurfaceHead
from vin.modules.table import Table

_OF_APPEARANCE = ("encoder.", "decoder.", "reader.blend.", "reader.fused.", "closer.encoder.mixing")


class LearnedMemory(Memory):
    """Fuses frames into cells and keeps keyframes; a read splats the one, warps the other and blends them.

    Args:
        channels: Of the appearance.
        appearance: ``labels`` (one-hot), ``rgb``, ``latent`` or ``none``.
        cell_size: Metres between cells; surfaces seen only from afar get coarser ones.
        trust_poses: Take the odometry as exact, with no tracking and no loop closure.
        encoder: Your own module, from pictures ``[N, C, H, W]`` to the cells' ``[N, features, h, w]`` on any grid.
        decoder: Your own module, from a read ``[N, C + features + 3, H, W]`` to its appearance ``[N, C, H, W]``. The
            read is the blended appearance, the cells' learned features, log depth, coverage and uncertainty.
        capacity: The most keyframes that are kept.
        keyframe_spacing: Pixels of the working grid, by which a frame's view must differ from every keyframe's.
        views: The keyframes that a read consults.
        points: About the most points of a frame that are fused into cells.
        blender_widths: The blender's channels at each scale. By default only colour and latents have one. With no
            appearance it weighs ranges.
        features: Learned numbers per cell. Colour and latents are stored too, as they are.
        decoder_widths: The channels at each scale of the network that decodes cells; by default for labels and ranges.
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
        recognise: Let the place head propose closures. Otherwise they are tried only where the poses suggest one.
        gauge_start: Start those from the two-view gauge, and not from the keyframe's own pose.
        pose_graph: Spread a closure over the graph. Otherwise only the nearest places move.
        erase: Let rays remove what they pass through.
        surface_widths: The channels at each scale of the network that mends noisy depth; by default there is none.
        momentum: Expect each step to be like the one before, as far as the walk has been smooth.
        follow_curves: In strips and scans, trust the curvature: carry normals along it, and pool it over a few columns.

    >>> from vin.geometry import PinholeCamera
    >>> memory = LearnedMemory(channels=3, appearance="rgb", trust_poses=True)
    >>> camera, poses = PinholeCamera.from_fov(1.0, 16, 12), PoseTW.identity(1, 2)
    >>> state = memory.observe(None, Frames(torch.rand(1, 2, 3, 12, 16), torch.ones(1, 2, 12, 16), camera, poses))
    >>> memory.predict(state, poses[:, :1]).appearance.shape
    torch.Size([1, 1, 3, 12, 16])
    """

    needs_depth = False
    state_settings = ("appearance", "cell_size", "features", "lmax")

    def __init__(
        self,
        channels: int = 3,
        appearance: str = "rgb",
        cell_size: float = 0.05,
        trust_poses: bool = False,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        capacity: int = 512,
        keyframe_spacing: float = 0.5,
        views: int = 6,
        points: int = 1024,
        blender_widths: Sequence[int] | None = None,
        features: int = 4,
        decoder_widths: Sequence[int] | None = None,
        samples: int = 1,
        softness: float = 0.02,
        lmax: int = 1,
        chunk: int = 8,
        commit_motion: float = 1.2,
        place_spacing: float = 1.0,
        local_radius: float = 10.0,
        matches: int = 1024,
        constant_heads: Sequence[str] = ("edge", "erase"),
        recognise: bool = True,
        gauge_start: bool = True,
        pose_graph: bool = True,
        erase: bool = True,
        surface_widths: Sequence[int] = (),
        momentum: bool = False,
        follow_curves: bool = False,
    ) -> None:
        settings = resolved(locals())
        super().__init__()
        self.channels, self.appearance, self.trust_poses, self.chunk = channels, appearance, trust_poses, chunk
        # Trusted poses need no fresh map to track against, and no closure to line up with an old one.
        self.commit_motion, self.local_radius = (math.inf,) * 2 if trust_poses else (commit_motion, local_radius)
        self.place_spacing = place_spacing
        self.needs_odometry = trust_poses
        self.encoding = encoding = EncodeSettings.of(settings)
        self.measured_at, inputs = encoding.measured_at, channels + (4 if encoding.keeps_appearance else 1)
        self.encoder = FeatureEncoder(inputs, features, encoding.keeps_appearance) if encoder is None else encoder
        self.tracker, self.closer = Tracker(TrackSettings.of(settings)), Closer(ClosureSettings.of(settings))
        self.step_edge = Head(3, 2, self.closer.settings.learns("edge"))
        self.writer = Writer(WriteSettings.of(settings))
        self.reader = (LatentReader if appearance == "latent" else Reader)(ReadSettings.of(settings))
        self.surface = SurfaceHead(channels, surface_widths) if surface_widths else None
        self.decoder = decoder

    def forward(self, frames: Frames, queries: Queries | None = None, state: MemoryState | None = None) -> Step:
        return quickly(partial(checked_call, self, self.run, frames, queries, state))

    def run(self, frames: Frames, queries: Queries, state: MemoryState) -> Step:
        sweeps = finds_depth(frames, state)
        if sweeps and not self.trust_poses:
            return self._trusting().run(frames, queries, state)
        state = upgrade_state(state, self.encoding)
        home = find_home(frames, state)
        origin, visit = find_origin(frames, state, home), resumed_at(state)
        arriving = self.encode(frames, origin, state)
        with full_precision(home):
            committed, pending = self._open(state, arriving)
            previous, settings = state.contents.get("previous"), self.tracker.settings
            assert not isinstance(previous, Table)
            if arriving.rows and not self.trust_poses and are_measured(arriving, settings, frames.has_odometry):
                last = committed.latest_odometry(pending)
                arriving, previous = measure_steps(
                    arriving, state.camera, previous, last, settings, frames.has_odometry
                )
            anchor, started = committed.odometry.tensor(), state.frames_seen > 0
            schedule = Schedule(pending, arriving, anchor, started, self.chunk, self.commit_motion, visit, sweeps)
            asked_in, asked_at = schedule.locate(schedule.moments.gather(1, queries.after + 1))
            asked = set(asked_in.unique().tolist())
            answers = Answers(queries, self.encode, self.writer, self.reader, self.decoder)
            reported, tracked = [], []
            for index in range(schedule.chunks):
                rows = schedule.chunk(index)
                commits = index < schedule.chunks - 1
                chunk = Chunk.of(rows, state.camera, self.measured_at)
                track = self._track(committed, chunk, rows, frames, commits, index == 0)
                if "resumed_at" in state.contents and not self.trust_poses and rows.rows and frames.mask.shape[1]:
                    track = begun(track, rows, committed, visit)
                rows = track.rows
                tracked.append(
                    torch.cat(
                        [is_right(committed.atlas, committed.belief, committed.pose.t[:, None]), rows["tracked"]], 1
                    )
                )
                reported.append(PoseTW.cat([committed.reported[:, None], PoseTW(rows["reported"])], 1))
                if index in asked:
                    shown, seen = (committed, rows) if self.trust_poses else as_read(committed, rows)
                    answers.draw(asked_in == index, asked_at, shown.placed(visit > 0), chunk, track._replace(rows=seen))
                if index in schedule.last_chunks:
                    is_first = index == min(schedule.last_chunks)
                    pending = rows if is_first else rows.where(schedule.last_chunk == index, pending)
                if commits:
                    committed = commit(self, committed, chunk, track, index < schedule.last_chunk)
            path = PoseTW.cat(reported, 1).take(schedule.moments).matrix().double()
            poses = rigid.as_pose(home_matrix(home)[:, None] @ path).to(home.dtype)

        view, context = answers.decode(state)
        contents = {**committed.contents(), "pending": pending.compact(1), "home": home} | visit_contents(state, origin)
        contents |= {} if previous is None else {"previous": previous}
        is_tracked = torch.cat(tracked, 1).gather(1, schedule.moments[:, 1:])
        return Step(view, replace(state, contents=contents, pose=poses[:, -1]), poses[:, 1:], {}, is_tracked, context)

    def for_latents(self, channels: int, **changes: Any) -> LearnedMemory:
        """A memory for latents, with this one's tracker, closer, writer and retrieval. ``changes`` are settings.

        The parts that see the appearance's values start untrained. Give `Frames` the ``colour`` to track by.
        """
        of_appearance = dict.fromkeys(("encoder", "decoder", "blender_widths", "decoder_widths"))
        settings = self.arguments() | of_appearance | {"channels": channels, "appearance": "latent"} | changes
        memory = construct(type(self), settings, "for_latents").to(self.writer.gate.constant)
        theirs = {name: x.shape for name, x in memory.state_dict().items() if not name.startswith(_OF_APPEARANCE)}
        memory.load_state_dict({name: x for name, x in self.state_dict().items() if theirs.get(name) == x.shape}, False)
        return memory.train(self.training)

    def resume(self, state: MemoryState, items: Tensor | Sequence[int] | None = None) -> MemoryState:
        """``state``, for a new visit: the next frame may be anywhere, and its odometry starts anew.

        ``step.tracked`` is 0 until the memory has recognised the old map and joined the new frames to it. From then on
        poses are in the first visit's frame. ``items`` are indices or a ``[B]`` mask; by default all.
        """
        if self.trust_poses:
            raise InputError("trust_poses: a new visit must be tracked to be joined; load the memory with it false")
        if "scale" in state.contents:
            raise InputError("state: it began without depth, and such frames are not tracked; start a new state")
        if not state.contents:
            return state
        state = upgrade_state(state, self.encoding)
        chosen, committed = state.frames_seen > state.reset(items).frames_seen, Committed.of(state.contents)
        pending = state.contents["pending"]
        assert isinstance(pending, Table)
        camera = state.camera.resized(*pending["depth"].shape[:1:-1])
        with full_precision(state.pose.t):
            descriptors = redescribed(self.closer.encoder, committed.keyframes, committed.descriptors, camera, chosen)
        return resumed(replace(state, contents={**state.contents, "descriptors": descriptors}), chosen)

    def map_points(self, state: MemoryState, dense: bool = False) -> MapPoints:
        """The committed cells or, if ``dense``, the keyframes' pixels; in the frame of the state's pose."""
        committed, home, pending = self._stored(state)
        if not dense:
            return cell_points(committed, home, self.measured_at or 0)
        return keyframe_points(committed, home, state.camera.resized(*pending["depth"].shape[:1:-1]))

    def trajectory(self, state: MemoryState) -> Trajectory:
        """The path of the keyframes and of the frames since the last commit, after all closures."""
        return trajectory(*self._stored(state))

    def depths(self, state: MemoryState) -> Depths:
        """The keyframes' depth, as it was given or as the memory has found it."""
        return keyframe_depths(self._stored(state)[0], (state.camera.height, state.camera.width))

    @property
    def encode(self) -> Encoding:
        return Encoding(self.encoding, self.encoder, self.surface, self.writer.gate.constant.dtype)

    def _trusting(self) -> LearnedMemory:
        """With the same weights. Depth that was found from the poses cannot correct them."""
        memory = copy.copy(self)
        memory.trust_poses, memory.commit_motion, memory.local_radius = True, math.inf, math.inf
        return memory

    def _stored(self, state: MemoryState) -> tuple[Committed, PoseTW, Table]:
        """With the transform from the map's frame to that of the state's pose, and the pending frames."""
        contents = upgrade_state(state, self.encoding).contents
        home, pending = contents["home"], contents["pending"]
        assert isinstance(home, Tensor) and isinstance(pending, Table)
        committed, pending = as_read(Committed.of(contents), pending)
        return committed.placed(resumed_at(state) > 0), PoseTW(home), pending

    def _open(self, state: MemoryState, arriving: Table) -> tuple[Committed, Table]:
        pending = state.contents["pending"] if state.contents else arriving.map(lambda x: torch.zeros_like(x[:, :1]))
        assert isinstance(pending, Table)
        if state.contents:
            committed = Committed.of(state.contents)
            if self.trust_poses:
                committed, pending = take_over(committed, pending)
        else:
            chunk = Chunk.of(pending, state.camera, self.measured_at)
            cells = self.writer.as_cells(chunk, PoseTW(pending["pose"]), state.frames_seen)
            cells = cells.map(lambda x: torch.zeros_like(x[:, :1]))
            committed = Committed.empty(cells, Keyframes.empty(pending))
        return replace(committed, cells=self.writer.adopt(committed.cells)), pending

    def _track(
        self, committed: Committed, chunk: Chunk, rows: Table, frames: Frames, commits: bool, continues: bool
    ) -> Track:
        if frames.mask.shape[1] == 0 or rows.rows == 0:
            return Track.as_given(rows, committed.belief)
        carried = (committed.correction[:, None] @ PoseTW(rows["odometry"])).tensor()
        rows = rows.update(pose=carried, reported=carried)
        if self.trust_poses:
            return Track.as_given(rows, committed.belief)
        track: Track = self.tracker(committed, chunk, rows, frames.has_odometry, commits, continues)
        return track
