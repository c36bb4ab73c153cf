"""Frames from a track's packets, against PyAV's own read of the whole file."""

import av
import numpy as np
import pytest

from rlhub.core.video import decoding, indexing
from rlhub.core.video.decoding import decoded_field
from rlhub.core.video.files import Video
from rlhub.core.video.old_pyav import is_old
from rlhub.errors import DamagedFileError, FormatError, LimitError, MissingExtraError

from support.video import AV1, HEVC, decoded, h264, joined, moving_scene, remuxed, with_parameters, write_video

ENCODINGS = {
    "b-frames.mp4": h264("b-adapt=0"),
    "open-groups.mp4": h264("b-adapt=0:open-gop=1"),
    "strips.mp4": h264("intra-refresh=1"),
    "av1.mp4": AV1,
    "hevc.mp4": HEVC,
    "matroska.mkv": h264(),
    "edit-list.mp4": h264() | {"first": -2},
    "uneven.mp4": h264() | {"stamps": np.cumsum(np.arange(30) % 4 + 1)},
    "odd.mp4": h264() | {"pixels": ("rgb24", "yuv444p"), "sides": (33, 47)},
    "odd-av1.mp4": AV1 | {"sides": (65, 67)},
    "ten-bits.mp4": h264() | {"pixels": ("rgb24", "yuv420p10le")},
    "full-range.mp4": h264() | {"pixels": ("rgb24", "yuvj420p")},
    "bt709.mp4": h264() | {"colours": {"colorspace": 1, "color_range": 1}},
    "bt709-full.mp4": AV1 | {"colours": {"colorspace": 1, "color_range": 2}, "sides": (64, 64)},
}


def written(folder, name, settings):
    settings = dict(settings)
    return write_video(folder / name, moving_scene(30, *settings.pop("sides", (64, 64))), **settings)


def assert_exact(path):
    video, expected = Video(path, path.name), decoded(path)
    for positions in (np.arange(len(video)), [20, 7, 7, 3], *np.arange(len(video))[:, None]):
        np.testing.assert_array_equal(decoded_field(video.field(np.array(positions))), expected[positions])


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_frame_alone_equals_a_read_from_the_start(tmp_path, name):
    assert_exact(written(tmp_path, name, ENCODINGS[name]))


@pytest.mark.parametrize("more", [{}, {"first": -3}, {"first": 7}, {"stamps": np.cumsum(np.arange(30) % 4 + 1)}])
@pytest.mark.skipif(is_old(), reason="the index needs PyAV 17")
def test_the_header_of_av1_lists_what_its_packets_do(tmp_path, monkeypatch, more):
    path = written(tmp_path, "a.mp4", AV1 | more)
    with monkeypatch.context() as patch:
        patch.delattr(indexing, "_from_the_packets")
        quick = Video(path, "")
    monkeypatch.setattr(indexing, "_from_the_header", lambda *_: None)
    np.testing.assert_equal(vars(quick._listing), vars(Video(path, "")._listing))


def test_av1_that_is_cut_after_its_header_is_an_error(tmp_path):
    path = written(tmp_path, "cut.mp4", AV1 | {"container_options": {"movflags": "faststart"}})
    path.write_bytes(path.read_bytes()[: Video(path, "").track.ends[20] - 1])
    with pytest.raises(DamagedFileError, match=r"cut\.mp4 .* missing, from packet 20 on"):
        Video(path, "cut.mp4")


def test_colours_that_only_the_container_names_are_followed(tmp_path):
    plain = written(tmp_path, "plain.mp4", h264())
    tagged = joined(tmp_path / "tagged.mkv", [plain], colours={"colorspace": 1, "color_range": 2})
    assert (decoded(tagged) != decoded(plain)).any()
    assert_exact(tagged)


@pytest.mark.parametrize("carried_in", ["first packet", "sample entry"])
def test_joined_videos_keep_their_own_parameters(tmp_path, carried_in):
    parts = [written(tmp_path, f"{n}.mp4", h264(more)) for n, more in enumerate(("crf=20", "crf=35:cabac=0"))]
    path = joined(tmp_path / "joined.mp4", parts, carried_in=carried_in)
    np.testing.assert_array_equal(decoded(path), np.concatenate([decoded(part) for part in parts]))
    assert_exact(path)


def test_an_old_pyav_refuses_the_parameters_that_it_cannot_see(tmp_path, monkeypatch):
    parts = [written(tmp_path, f"{n}.mp4", h264(more)) for n, more in enumerate(("crf=20", "crf=35:cabac=0"))]
    path = joined(tmp_path / "joined.mp4", parts, carried_in="sample entry")
    monkeypatch.setattr(av, "__version__", "15.1.0")
    assert len(Video(parts[0], "")) == 30
    with pytest.raises(MissingExtraError, match="av>=17"):
        Video(path, "")


def test_parameters_that_change_inside_a_group_reach_no_other_pass(tmp_path):
    plain, other = (written(tmp_path, f"{qp}.mp4", h264(f"bframes=0:cabac=0:qp={qp}")) for qp in (20, 24))
    with av.open(str(other)) as file:

        def change(number, packet):
            return with_parameters(packet, file.streams.video[0], "a packet") if number == 27 else packet

        path = remuxed(tmp_path / "changing.mp4", plain, change)
    video, expected = Video(path, ""), decoded(path)
    assert (expected[28] != decoded(plain)[28]).any()
    for position in (28, 3):
        np.testing.assert_array_equal(video.frames(np.array([position]))[0], expected[position])


def test_av1_with_a_false_key_frame_is_read_from_the_true_one_before(tmp_path):
    path = written(tmp_path, "a.mp4", AV1)
    expected, data = decoded(path), bytearray(path.read_bytes())
    second_key = data.rindex(b"stss") + 16
    assert int.from_bytes(data[second_key : second_key + 4]) == 9
    data[second_key : second_key + 4] = (12).to_bytes(4)
    path.write_bytes(data)
    np.testing.assert_array_equal(Video(path, "").frames(np.array([12])), expected[[12]])


@pytest.mark.parametrize("settings", [h264("qp=1"), AV1, HEVC], ids=["h264", "av1", "hevc"])
@pytest.mark.parametrize(("colorspace", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)], ids=["709", "601"])
@pytest.mark.parametrize("is_full", [False, True])
def test_colours_follow_the_standards_formula(tmp_path, settings, colorspace, red, blue, is_full):
    planes = np.tile(np.repeat(np.uint8([90, 90, 90, 90, 100, 200]), 16 * 64).reshape(96, 64), (4, 1, 1))
    tags = {"colorspace": colorspace, "color_range": 1 + is_full}
    write_video(tmp_path / "a.mp4", planes, pixels=("yuv420p", "yuv420p"), colours=tags, **settings)
    luma, chroma = (90, 1) if is_full else ((90 - 16) * 255 / 219, 255 / 224)
    r, b = luma + 2 * (1 - red) * chroma * (200 - 128), luma + 2 * (1 - blue) * chroma * (100 - 128)
    found = Video(tmp_path / "a.mp4", "").frames(np.array([0]))[0, 32, 32]
    np.testing.assert_allclose(found, [r, (luma - red * r - blue * b) / (1 - red - blue), b], atol=3)


def test_a_file_that_was_cut_at_an_open_group_gives_the_frames_after_the_cut(tmp_path):
    whole = written(tmp_path, "whole.mp4", HEVC)
    track = Video(whole, "").track
    key = np.flatnonzero(track.leads == 0)[1]
    assert track.frames[key + 1] < track.frames[key]
    video = Video(joined(tmp_path / "cut.mkv", [whole], skipped=key), "cut.mkv")
    after = 30 - track.frames[key]
    np.testing.assert_array_equal(decoded_field(video.field(np.arange(len(video))[-after:])), decoded(whole)[-after:])
    with pytest.raises(DamagedFileError, match="gives no picture"):
        decoded_field(video.field(np.array([0])))


@pytest.mark.parametrize("settings", [h264("b-adapt=0"), AV1, HEVC], ids=["h264", "av1", "hevc"])
def test_a_packet_that_was_lost_in_the_source_spoils_no_picture(tmp_path, settings):
    path = written(tmp_path, "bad.mp4", settings)
    track, expected, sound = Video(path, "").track, decoded(path), path.read_bytes()
    for packet in (9, 10, 13):
        start, end = track.starts[packet], track.ends[packet]
        path.write_bytes(sound[:start] + bytes(end - start) + sound[end:])
        video, refused = Video(path, "bad.mp4", "bad.mp4"), {}
        for position in range(30):
            try:
                np.testing.assert_array_equal(decoded_field(video.field(np.array([position])))[0], expected[position])
            except DamagedFileError as error:
                refused[position] = str(error)
        assert f"frame {track.frames[packet]} of bad.mp4" in refused[track.frames[packet]]
        assert refused.keys().isdisjoint([0, 29])


def test_a_flipped_bit_in_av1_is_noticed(tmp_path):
    path = written(tmp_path, "bad.mp4", AV1)
    end, sound = Video(path, "").track.ends[0], path.read_bytes()
    for place in range(end - 12, end - 6):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 16]) + sound[place + 1 :])
        with pytest.raises(DamagedFileError, match="frame 0 of"):
            decoded_field(Video(path, "bad.mp4").field(np.array([0])))


def test_a_file_that_shrinks_after_it_was_listed_is_an_error(tmp_path):
    path = written(tmp_path, "short.mp4", h264("bframes=0"))
    video = Video(path, "short.mp4", "short.mp4")
    path.write_bytes(path.read_bytes()[: video.track.ends[28] + 3])
    with pytest.raises(DamagedFileError, match=r"frame 29 of short\.mp4 is cut"):
        decoded_field(video.field(np.array([29])))


def test_a_change_of_size_is_an_error(tmp_path):
    parts = [written(tmp_path, f"{side}.mp4", h264() | {"sides": (side, 64)}) for side in (64, 32)]
    with pytest.raises(FormatError, match="size changes to 32 x 64"):
        decoded_field(Video(joined(tmp_path / "both.mp4", parts), "").field(np.array([40])))


def test_the_ranges_that_are_announced_are_the_ones_that_are_read(tmp_path, monkeypatch):
    track, packets, asked = Video(written(tmp_path, "a.mp4", AV1), "").track, np.array([27, 3, 1]), []
    read = type(track.source).read
    monkeypatch.setattr(type(track.source), "read", lambda *given: asked.append(given[1:]) or read(*given))
    decoding.decoded(track, packets)
    np.testing.assert_array_equal(asked, [track.byte_ranges(packets)])
    np.testing.assert_array_equal(asked[0], [track.starts[[0, 24]], track.ends[[3, 27]]])


def test_more_packets_than_fit_in_memory_are_decoded_in_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BYTES_AT_ONCE", 100)
    assert_exact(written(tmp_path, "a.mp4", h264()))


def test_a_field_beyond_the_limit_on_expansion_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "VIDEO", (0, 2))
    with pytest.raises(LimitError, match="its video would unpack"):
        decoded_field(Video(written(tmp_path, "a.mp4", h264()), "").field(np.arange(30)))


def test_large_frames_take_more_cores_than_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    asked, in_runs = [], decoding.in_runs
    monkeypatch.setattr(
        decoding, "in_runs", lambda *given, **how: asked.append(how["threads"]) or in_runs(*given, **how)
    )
    for sides in ((96, 96), (480, 640)):
        Video(write_video(tmp_path / "a.mp4", np.zeros((1, *sides, 3), np.uint8)), "").frames(np.array([0]))
    assert asked == [8, 33]


def test_other_codecs_are_decoded_at_once(tmp_path):
    path = written(tmp_path, "old.mp4", {"codec": "mpeg4"})
    with av.open(str(path)) as file:
        assert file.streams.video[0].codec_context.name == "mpeg4"
    np.testing.assert_array_equal(Video(path, "").field(np.arange(30)), decoded(path))
