import numpy as np

from vin.data.recordings import open_recording


def test_a_video_reads_with_its_confidence(walk, tmp_path):
    folder = walk.save_arkit(tmp_path / "4077/4077_frames")
    names = sorted(path.name for path in (folder / "lowres_depth").iterdir())
    walk.save_pictures(folder / "confidence", names, np.tile(np.arange(32, dtype=np.uint8) % 3, (10, 24, 1)))
    (folder / "lowres_wide/4077_99.250.png").unlink()
    recording = open_recording(tmp_path)
    walk.assert_is(recording, [0, 2, 3, 4, 5, 6, 7, 8, 9])
    assert recording.dropped == {"without colour": 1}
    assert recording.read().depth_confidence[0, 0, 0, :3].tolist() == [0, 0.5, 1]


def test_the_published_sample_is_read_whole(recording):
    opened = open_recording(recording("arkit_kitchen/native"))
    assert len(opened) == 24 and opened.appearance_shape == (3, 192, 256) and not opened.dropped
