"""Cameras as `image` features, which are files in the rows and lose nothing, and any camera's entry in `info.json`."""

import io
from typing import Any

import numpy as np

from rlhub.core.threads import in_runs
from rlhub.core.trees import Array, Key
from rlhub.dataset.gather import Steps
from rlhub.errors import import_extra
from rlhub.sharing.lerobot.features import Camera, Features
from rlhub.sharing.lerobot.files import arrow
from rlhub.sharing.lerobot.origin import depth_settings, depth_unit
from rlhub.store.reader import BlobLeaf

_EXIF_ORIENTATION = 0x0112


def _pillow() -> Any:
    return import_extra("PIL.Image", extra="images", purpose="Writing frames for LeRobot")


def _encoded(picture: Array) -> bytes:
    image = _pillow().fromarray(np.ascontiguousarray(picture[..., 0] if picture.shape[2] == 1 else picture))
    file = io.BytesIO()
    if picture.dtype == np.uint8:
        image.save(file, "PNG", compress_level=3)
    else:
        image.save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def _reads_alike(file: bytes) -> bool:
    """Unlike rlhub, LeRobot turns a picture as its EXIF says, and gives a palette's numbers in place of colours."""
    with _pillow().open(io.BytesIO(file)) as image:
        return bool(image.mode != "P" and image.getexif().get(_EXIF_ORIENTATION, 1) == 1)


def _kept_files(steps: Steps, key: Key) -> list[bytes | None]:
    """The source's own file for each step, where the store has one."""
    column = steps.view.columns[key]
    rows, parts = column.layout.first_rows[steps.episode] + steps.step, column.parts_of(steps.episode)
    files = np.full(len(rows), None)
    for part in np.unique(parts).tolist():
        if isinstance(leaf := column.leaves[part], BlobLeaf) and leaf.encoding == "image" and not leaf.remote:
            data, starts, stops = leaf.entries(leaf.array.take(rows[parts == part]))
            kept = (data[start:stop].tobytes() for start, stop in zip(starts, stops, strict=True))
            files[parts == part] = np.fromiter((file if _reads_alike(file) else None for file in kept), object)
    return list(files)


def image_files(steps: Steps, key: Key, camera: Camera) -> Any:
    """The cells of an `image` feature."""
    cells: list[bytes | None] = [None] * len(steps.step) if camera.has_channels_first else _kept_files(steps, key)
    lacking = np.flatnonzero([file is None for file in cells])
    pictures = camera.pictures(Steps(steps.view, steps.episode[lacking], steps.step[lacking]).column(key))

    def encode(numbers: range) -> None:
        for number in numbers:
            cells[lacking[number]] = _encoded(pictures[number])

    in_runs(encode, len(lacking))
    pyarrow = arrow()
    members = [pyarrow.array(cells, pyarrow.binary()), pyarrow.nulls(len(cells), pyarrow.string())]
    return pyarrow.StructArray.from_arrays(members, ["bytes", "path"])


def described(features: Features, name: str) -> dict[str, Any]:
    camera, clips = features.cameras[name], features.videos.get(name)
    info: dict[str, Any] = {"is_depth_map": camera.is_depth}
    if clips:
        info |= dict(zip(("video.height", "video.width", "video.channels"), camera.shape, strict=True))
        info |= {"video.codec": clips.codec, "video.pix_fmt": clips.pix_fmt, "video.fps": features.fps}
        info["has_audio"] = False
        if camera.is_depth and (settings := depth_settings(features.view, name)):
            info |= settings | {"depth_unit": "mm"}  # That of its statistics.
    elif unit := depth_unit(features.view, name):
        info["depth_unit"] = unit
    names = ["height", "width", "channels"]
    return {"dtype": "video" if clips else "image", "shape": camera.shape, "names": names, "info": info}
