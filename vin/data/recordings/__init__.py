"""Readers for recordings. Each format gives a `Source`, which `settled` turns into a checked `Recording`."""

from vin.data.recordings.episode_file import episode_arrays, write_episode_file
from vin.data.recordings.opening import open_recording, open_recordings, read_episodes
from vin.data.recordings.options import ReadOptions, ReadSettings
from vin.data.recordings.recording import Recording

__all__ = [
    "ReadOptions",
    "ReadSettings",
    "Recording",
    "episode_arrays",
    "open_recording",
    "open_recordings",
    "read_episodes",
    "write_episode_file",
]
