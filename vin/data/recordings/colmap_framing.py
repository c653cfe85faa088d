"""Check that each file of a binary COLMAP model is as long as its counts say.

COLMAP reads past the end of a file that was cut short, and then hangs or makes up numbers.
"""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vin.errors import InputError

Skip = Callable[[bytes, int], int]  # from where a record starts to where it ends


def _past_list(content: bytes, start: int, head: int, count: str, item: int) -> int:
    """Past ``head`` bytes, a count in the struct format ``count``, and so many items of ``item`` bytes."""
    return start + head + struct.calcsize(count) + item * struct.unpack_from(count, content, start + head)[0]


def _past_camera(content: bytes, start: int) -> int:
    import pycolmap

    model = pycolmap.CameraModelId(struct.unpack_from("<i", content, start + 4)[0])
    return start + 24 + 8 * len(pycolmap.Camera.create_from_model_id(0, model, 1.0, 1, 1).params)


def _past_image(content: bytes, start: int) -> int:
    return _past_list(content, content.index(0, start + 64), 1, "<Q", 24)


def _past_rig(content: bytes, start: int) -> int:
    (sensors,) = struct.unpack_from("<I", content, start + 4)
    end = start + 8 + 8 * (sensors > 0)
    for _ in range(sensors - 1):  # all but the first may have a pose
        end = _past_list(content, end, 8, "<?", 56)
    return end


_RECORDS: dict[str, Skip] = {
    "cameras.bin": _past_camera,
    "images.bin": _past_image,
    "rigs.bin": _past_rig,
    "frames.bin": partial(_past_list, head=64, count="<I", item=16),
    "points3D.bin": partial(_past_list, head=43, count="<Q", item=8),
}


def check_framing(model: Path) -> None:
    for path in filter(Path.is_file, (model / name for name in _RECORDS)):
        content, end = path.read_bytes(), 8
        try:
            for _ in range(struct.unpack_from("<Q", content)[0]):
                end = _RECORDS[path.name](content, end)
        except (struct.error, ValueError, OverflowError):
            end = -1
        if end != len(content):
            raise InputError(f"{path}: it is cut short or damaged; copy it again")
