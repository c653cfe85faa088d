"""A call's questions are drawn chunk by chunk, each from what was known by its frame, and then decoded together."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from vin.geometry import PoseTW
from vin.memory.base import collect, question_order, select
from vin.memory.learned.chunk import Chunk
from vin.memory.learned.depth import pending_depth
from vin.memory.learned.encode import Encoding
from vin.memory.learned.keyframes import Keyframes, map_from_keyframes
from vin.memory.learned.read import Reader, SceneDecoder
from vin.memory.learned.scale import from_map, lengths_from_map, to_map
from vin.memory.learned.scene import Questions, Scene
from vin.memory.learned.state import Committed
from vin.memory.learned.track import Track
from vin.memory.learned.write import Writer
from vin.memory.records import Context, Queries, View, check_shape
from vin.memory.state import MemoryState
from vin.modules.table import take_rows


def scene_decoder(reader: Reader, decoder: nn.Module | None) -> SceneDecoder:
    """What draws the views: the memory's reader, unless its ``decoder`` does that itself."""
    return decoder.over(reader) if isinstance(decoder, SceneDecoder) else reader


@dataclass(eq=False)
class Answers:
    """``decoder`` is a user's own, if there is one."""

    queries: Queries
    encode: Encoding
    writer: Writer
    reader: Reader
    decoder: nn.Module | None
    _drawn: list[tuple[Tensor, Tensor, dict[str, Tensor]]] = field(default_factory=list)
    _units: list[Tensor] = field(default_factory=list)
    _contexts: list[Context] = field(default_factory=list)

    def draw(self, is_due: Tensor, time: Tensor, committed: Committed, chunk: Chunk, track: Track) -> None:
        """The questions ``[B, Q]`` that are due in this chunk, each after ``time`` of its slots."""
        queries, (slots, due) = self.queries, select(is_due)
        assert queries.camera is not None
        time, believed = time.gather(1, slots) * due, PoseTW.cat([committed.pose[:, None], track.causal], 1)
        target = believed.take(time) @ queries.current_from_target.take(slots).to(believed.dtype)
        questions = Questions(to_map(target, committed.scale), queries.camera.take(slots).to(target.dtype), time)
        scene = self._scene(committed, chunk, track, int(time.max()))
        drawn = scene_decoder(self.reader, self.decoder).render(scene, questions)
        self._drawn.append((slots, due, drawn))
        if committed.scale is not None:
            self._units.append(lengths_from_map(torch.ones_like(target.t[..., 0]), committed.scale))
        if queries.context:
            found = self.reader.context(scene, questions, queries.context, drawn)
            self._contexts.append(replace(found, target_from_frame=from_map(found.target_from_frame, committed.scale)))

    def decode(self, state: MemoryState) -> tuple[View, Context | None]:
        if not self._drawn:
            return collect([], self.queries, state), None
        slots, due, drawn = zip(*self._drawn, strict=True)
        order, contexts = question_order(slots, due, self.queries), self._contexts

        def joined(*parts: Tensor) -> Tensor:
            whole = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            return whole if whole.shape[1] == order.shape[1] == 1 else take_rows(whole, order)

        whole = {name: joined(*(x[name] for x in drawn)) for name in drawn[0]}
        view = scene_decoder(self.reader, self.decoder)(whole, self.queries.camera)
        if self.decoder is not None and not isinstance(self.decoder, SceneDecoder):
            view = _decoded(self.decoder, view, self.encode.settings.features)
        if self._units and view.depth is not None:
            view = replace(view, depth=view.depth * joined(*self._units)[..., None, None])
        return view, contexts[0].map(joined, *contexts[1:]) if contexts else None

    def _scene(self, committed: Committed, chunk: Chunk, track: Track, known: int) -> Scene:
        """What is committed, and the first ``known`` of the pending frames."""
        cells, keyframes, owner = committed.cells, committed.keyframes, committed.atlas.current
        poses = map_from_keyframes(keyframes.table, committed.atlas).tensor()
        cells = cells.update(birth=torch.zeros_like(cells["owner"]))
        table = keyframes.table.update(pose=poses, birth=torch.zeros_like(keyframes.table["owner"]))
        keyframes = replace(keyframes, table=table)
        if known:
            birth = torch.arange(1, known + 1, device=owner.device).expand(len(owner), -1)
            chunk, rows, believed = chunk[:, :known], track.rows.map(lambda x: x[:, :known]), track.causal[:, :known]
            if committed.scale is not None:
                rows = pending_depth(self.encode, committed, rows, believed, chunk.camera)
                chunk = Chunk.of(rows, chunk.camera, self.encode.settings.measured_at)
                believed = to_map(believed, committed.scale)
            fresh = self.writer.as_cells(chunk, believed, owner)
            cells = cells.append(fresh.update(birth=birth.repeat_interleave(fresh.rows // known, 1)))
            latest = Keyframes.from_frames(rows, owner, believed)
            keyframes = keyframes.followed_by(replace(latest, table=latest.table.update(birth=birth)))
        return Scene(cells, keyframes, chunk.camera, committed.light)


def _decoded(decoder: nn.Module, view: View, learned: int) -> View:
    """``view``, with the appearance that a user's ``decoder`` makes of it."""
    assert not (view.features is None or view.depth is None or view.coverage is None or view.uncertainty is None)
    images = torch.stack([view.depth.log(), view.coverage, view.uncertainty], 2)
    appearance = decoder(torch.cat([view.appearance, view.features[:, :, -learned:], images], 2).flatten(0, 1))
    check_shape("what the decoder gave", appearance.shape, view.appearance.flatten(0, 1).shape)
    return replace(view, appearance=appearance.unflatten(0, view.appearance.shape[:2]))
