"""Videos whose frames spell their own numbers."""

import av
import numpy as np
import pytest

from rlhub.core.video.old_pyav import is_old

FPS = 30
AV1 = {"codec": "libsvtav1", "options": {"g": "8", "preset": "12", "svtav1-params": "lp=1"}}
HEVC = {
    "codec": "libx265",
    "options": {"g": "8", "preset": "ultrafast", "x265-params": "log-level=0:b-adapt=0:bframes=2:pools=1"},
}


def h264(parameters=""):
    return {"options": {"g": "8", "bf": "3", "x264-params": f"scenecut=0:{parameters}"}}


def numbered_frames(numbers):
    """Frames whose 16 squares spell a number in black and white, which survives any codec."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(16)) & 1
    return (255 * bits.reshape(-1, 4, 4, 1)).repeat(16, 1).repeat(17, 2).repeat(3, 3).astype(np.uint8)


def frame_numbers(frames):
    bits = np.asarray(frames)[:, 8::16, 8::17, 0].reshape(-1, 16) > 127
    return (bits << np.arange(16)).sum(axis=1).tolist()


def write_video(path, frames, *, codec="libx264", options=None, pixels=("rgb24", "yuv420p"), first=0, **container):
    """Beside the container's own arguments, it takes `stamps` for the frames and `colours` for the codec."""
    stamps, colours = container.pop("stamps", first + np.arange(len(frames))), container.pop("colours", {})
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", **container) as file:
        stream = file.add_stream(codec, FPS, options or {"g": "4", "bf": "2"})
        like = av.VideoFrame.from_ndarray(frames[0], format=pixels[0])
        stream.height, stream.width, stream.pix_fmt = like.height, like.width, pixels[1]
        for name, value in colours.items():
            setattr(stream.codec_context, name, value)
        for stamp, values in zip(stamps.tolist(), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(values, format=pixels[0])
            frame.pts = stamp
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def joined(path, parts, *, carried_in="first packet", colours=None, skipped=0):
    """These files' packets in one. A later H.264 part's parameter sets are `carried_in` something."""
    with av.open(str(path), "w") as file:
        stream, offset = None, 0
        for number, part in enumerate(parts):
            with av.open(str(part)) as source:
                given = source.streams.video[0]
                stream = stream or file.add_stream_from_template(given)
                for name, value in (colours or {}).items():
                    setattr(stream.codec_context, name, value)
                for place, old in enumerate([packet for packet in source.demux(given) if packet.size][skipped:]):
                    packet = with_parameters(old, given, carried_in) if number and not place else old
                    packet.pts, packet.dts, packet.stream = old.pts + offset, old.dts + offset, stream
                    file.mux(packet)
                offset += given.duration
    return path


def remuxed(path, source, change):
    """A copy in which each packet is `change(number, packet)`."""
    with av.open(str(source)) as given, av.open(str(path), "w") as file:
        stream = file.add_stream_from_template(given.streams.video[0], opaque=True)
        for number, old in enumerate([packet for packet in given.demux(video=0) if packet.size]):
            packet = change(number, old)
            packet.pts, packet.dts, packet.stream = old.pts, old.dts, stream
            file.mux(packet)
    return path


def with_parameters(packet, stream, carried_in):
    extradata = stream.codec_context.extradata
    if carried_in == "sample entry":
        if is_old():
            pytest.skip("writing a second sample entry needs PyAV 17")
        kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
        side = av.packet.PacketSideData(kind, len(extradata))
        side.update(extradata)
        packet.set_sidedata(side)
        return packet
    # One sequence parameter set and one for pictures, each after two bytes of length.
    end = 8 + int.from_bytes(extradata[6:8])
    sets = extradata[8:end], extradata[end + 3 : end + 3 + int.from_bytes(extradata[end + 1 : end + 3])]
    fresh = av.Packet(b"".join(len(unit).to_bytes(4) + unit for unit in sets) + bytes(packet))
    fresh.is_keyframe, fresh.time_base, fresh.duration = packet.is_keyframe, packet.time_base, packet.duration
    return fresh


def decoded(path):
    """Every frame, read from the start with no seek."""
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24", **_ranges(frame)) for frame in file.decode(video=0)])


def _ranges(frame):
    """Before version 17, PyAV follows a frame's matrix and range only if it is given two ranges that differ."""
    if not is_old():
        return {}
    ranges = ("JPEG", "MPEG") if frame.color_range == 2 else ("MPEG", "JPEG")
    return dict(zip(("src_color_range", "dst_color_range"), ranges, strict=True))


def moving_scene(count, height=48, width=64):
    """Coloured tiles that drift, so that each frame differs and depends on its neighbours."""
    tiles = np.random.default_rng(0).integers(0, 256, (40, 80, 3), np.uint8).repeat(6, 0).repeat(6, 1)
    return np.stack([tiles[n % 30 : n % 30 + height, 2 * n : 2 * n + width] for n in range(count)])
