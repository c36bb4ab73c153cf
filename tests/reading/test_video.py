import av
import numpy as np
import pytest

from rlhub.core.video.files import Video
from rlhub.errors import DamagedFileError, FormatError, LimitError

from support.video import FPS, decoded, frame_numbers, numbered_frames, write_video

ENCODINGS = {
    "b-frames.mp4": {"options": {"g": "12", "bf": "3"}},
    "open-groups.mp4": {"options": {"g": "12", "bf": "3", "x264-params": "open-gop=1:scenecut=0"}},
    "one-key-frame.mp4": {"options": {"g": "999", "sc_threshold": "0"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "2", "preset": "12"}},
    "hevc.mp4": {"codec": "libx265", "options": {"g": "12", "x265-params": "log-level=0"}},
    "matroska.mkv": {},
    "mpeg4.mp4": {"codec": "mpeg4"},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_any_run_of_frames_equals_a_read_from_the_start(tmp_path, name):
    path = write_video(tmp_path / name, numbered_frames(range(60)), **ENCODINGS[name])
    video, expected = Video(path, name), decoded(path)
    assert frame_numbers(expected) == list(range(60))
    for numbers in (range(60), [59], [30, 7, 7, 41], *(range(start, start + 3) for start in range(9, 15))):
        positions = video.positions(np.array(numbers), FPS)
        np.testing.assert_array_equal(video.frames(positions), expected[list(numbers)])


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    video = Video(write_video(tmp_path / "cut.mp4", numbered_frames(range(12)), first=-2), "cut.mp4")
    assert frame_numbers(video.frames(np.arange(len(video)))) == list(range(2, 12))


def test_frames_are_exact_hours_into_a_file(tmp_path):
    late = 4 * 3600 * FPS + 1
    video = Video(write_video(tmp_path / "late.mp4", numbered_frames(range(9)), first=late), "late.mp4")
    assert frame_numbers(video.frames(video.positions(late + np.arange(3, 9), FPS))) == list(range(3, 9))


def test_a_time_without_a_frame_is_an_error(tmp_path):
    video = Video(write_video(tmp_path / "short.mp4", numbered_frames(range(3))), "short.mp4")
    with pytest.raises(FormatError, match=r"short.mp4 has no frames at 0.100 s, where row 3"):
        video.positions(np.arange(4), FPS)


@pytest.mark.parametrize("damage", ["cut", "cut after the index", "overwritten", "text"])
def test_damage_is_reported(tmp_path, damage):
    noise = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8)
    flags = {"movflags": "faststart"} if damage == "cut after the index" else {}
    path = write_video(tmp_path / "bad.mp4", noise, container_options=flags)
    data = path.read_bytes()
    half = len(data) // 2
    changed = {"overwritten": data[:half] + bytes(4000) + data[half + 4000 :], "text": b"no video"}
    path.write_bytes(changed.get(damage, data[:half]))
    with pytest.raises(DamagedFileError, match=r"bad\.mp4"):
        Video(path, "bad.mp4").frames(np.arange(20))


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_broken_packet_is_named_by_its_frame(tmp_path, codec):
    path = write_video(tmp_path / "bad.mp4", numbered_frames(range(12)), codec=codec, options={"g": "4", "bf": "0"})
    with av.open(str(path)) as file:
        packet, data = list(file.demux(video=0))[6], path.read_bytes()
    path.write_bytes(data[: packet.pos] + bytes(packet.size) + data[packet.pos + packet.size :])
    with pytest.raises(DamagedFileError, match=r"frame 6 of bad\.mp4 cannot be decoded"):
        Video(path, "bad.mp4", "bad.mp4").frames(np.arange(12))


def test_a_list_of_other_files_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", numbered_frames(range(3)))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(DamagedFileError, match=r"list\.mp4"):
        Video(tmp_path / "list.mp4", "list.mp4")


def test_frames_beyond_the_limit_on_expansion_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.core.video.files.VIDEO", (0, 2))
    video = Video(write_video(tmp_path / "still.mp4", np.zeros((20, 64, 64, 3), np.uint8)), "still.mp4")
    with pytest.raises(LimitError, match=r"still\.mp4 would unpack"):
        video.frames(np.arange(20))
