import shutil

import numpy as np
import pytest

from vin.data.recordings import open_recording, open_recordings
from vin.errors import InputError


@pytest.mark.parametrize("frames", ["0a1b", "", "frames/0a1b", "../frames/test/0a1b"])
def test_a_camera_file_finds_its_frames(walk, tmp_path, frames):
    (tmp_path / "test").mkdir()
    path = walk.save_realestate(tmp_path / "test", frames)
    (path.parent / frames / "45066734.png").unlink()
    for recording in (open_recording(path), open_recording(tmp_path)):
        walk.assert_is(recording, [0, 1, 3, 4, 5, 6, 7, 8, 9])
        assert recording.dropped == {"whose picture is missing": 1}
        assert np.allclose(recording.time_s[0, :3] + recording.start_time_s, [45, 45.033367, 45.100101])


def test_frames_with_other_names_are_taken_in_order_only_if_none_is_missing(walk, tmp_path):
    path = walk.save_realestate(tmp_path)
    for number, picture in enumerate(sorted((tmp_path / "0a1b").iterdir())):
        picture.rename(picture.with_stem(f"{number + 5}"))
    walk.assert_is(open_recording(path))
    (tmp_path / "0a1b/8.png").unlink()
    with pytest.raises(InputError, match="10 cameras, and 9 pictures"):
        open_recording(path)


def test_clips_whose_video_is_gone_are_counted(walk, tmp_path, caplog):
    shutil.copy(walk.save_realestate(tmp_path), tmp_path / "ffff.txt")
    assert len(open_recordings(tmp_path)) == 1 and "1 of its 2 camera files have no frames" in caplog.text
