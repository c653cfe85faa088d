"""What a file or a folder is, when it is no recording, and how to make one of it."""

import mimetypes
from pathlib import Path

from vin.data.recordings.images import IMAGE_SUFFIXES
from vin.data.recordings.text import OPENERS

FORMATS = (
    "a recording is an .npz episode file, a transforms.json, a COLMAP model, a RealEstate10K camera file, a TUM or "
    "ARKitScenes folder, a folder of frames, or a CARMEN log (.clf or .log)"
)

_EXPORT = "export its frames as a TUM folder or an .npz episode file"
_VIDEO = (
    "a video, which has no poses; find them with 'ns-process-data video --data VIDEO --output-dir DIR' or with COLMAP, "
    "and give that folder"
)
_PICTURES = (
    "pictures without poses or depth; find poses with 'ns-process-data images --data FOLDER --output-dir DIR' or with "
    "COLMAP, and give that folder"
)
_KINDS = {
    _VIDEO: ".mkv .m4v .mts .insv",
    "a single picture; give the folder of the whole recording": " ".join([*IMAGE_SUFFIXES, ".heic", ".exr"]),
    "an archive; unpack it, and give the folder": ".zip .tar .tgz .7z .rar .r3d",
    f"a ROS bag; {_EXPORT}": ".bag .mcap .db3",
    "a ScanNet sensor stream; export it with ScanNet's SensReader, and give the folder": ".sens",
    f"a camera's own container; {_EXPORT}": ".vrs .svo .svo2 .oni .klg",
    "a point cloud or a mesh, without the frames that it was made from; give those": (
        ".ply .pcd .las .laz .e57 .obj .glb .gltf .usdz .splat"
    ),
    "a PyTorch or pickle file, such as weights or a state; save frames with vin.data.write_episode_file": (
        ".pt .pth .ckpt .torch .pkl .pickle .safetensors"
    ),
    "arrays in another container; save them with vin.data.write_episode_file": ".npy .h5 .hdf5 .mat .parquet .tfrecord",
    "a database, such as COLMAP's of features; run COLMAP's mapper, and give the project's folder": ".db",
    "a pose graph, without frames; vin.data.g2o reads it": ".g2o",
    "settings or a table; give the folder of the recording that it belongs to": ".yaml .yml .xml .toml .csv .tsv",
}
_BY_SUFFIX = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes.split()}


def describe_file(path: Path) -> str | None:
    """By its name, where that rules out a recording."""
    suffix = (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()
    is_video = mimetypes.types_map.get(suffix, "").startswith("video/")
    return _VIDEO if is_video else _BY_SUFFIX.get(suffix)


def describe_folder(folder: Path) -> str:
    """What a folder without recordings holds instead."""
    files = sorted(path for place in (folder, folder / "images") for path in place.glob("[!.]*") if path.is_file())
    if sum(path.suffix.lower() in IMAGE_SUFFIXES for path in files) > 1:
        return f"it has {_PICTURES}"
    known = (f"{path.name} is {kind}" for path in files if (kind := describe_file(path)))
    return next(known, FORMATS) if len(files) == 1 else FORMATS
