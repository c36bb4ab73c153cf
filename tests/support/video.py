"""Videos whose frames spell their own numbers."""

import av
import numpy as np

FPS = 30


def numbered_frames(numbers):
    """Frames whose 16 squares spell a number in black and white, which survives any codec."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(16)) & 1
    return (255 * bits.reshape(-1, 4, 4, 1)).repeat(16, 1).repeat(17, 2).repeat(3, 3).astype(np.uint8)


def frame_numbers(frames):
    bits = np.asarray(frames)[:, 8::16, 8::17, 0].reshape(-1, 16) > 127
    return (bits << np.arange(16)).sum(axis=1).tolist()


def write_video(path, frames, *, codec="libx264", options=None, pixels=("rgb24", "yuv420p"), first=0, **container):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", **container) as file:
        stream = file.add_stream(codec, FPS, options or {"g": "4", "bf": "2"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels[1]
        for number, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, format=pixels[0])
            frame.pts = first + number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def decoded(path):
    """Every frame, read from the start with no seek."""
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
