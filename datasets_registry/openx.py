"""Open X-Embodiment: robot datasets in RLDS, under their folder names in the bucket."""

import math
from collections.abc import Iterator

from rlhub.core import spaces
from rlhub.plugin import DatasetSpec, Family, Origin

from .tables import read_table

# The second bucket may lack the later sets, and its files are not known to equal the first's. A load never mixes them.
_HOSTS = (
    "https://storage.googleapis.com/gresearch/robotics",
    "https://storage.googleapis.com/gdm-robotics-open-x-embodiment",
)

_BGR_CAMERAS = {
    "berkeley_autolab_ur5": "hand_image",
    "berkeley_fanuc_manipulation": "image and wrist_image",
    "stanford_hydra_dataset_converted_externally_to_rlds": "image and wrist_image",
    "utaustin_mutex": "image and wrist_image",
}
# VIMA also lists each scene's objects, in fields whose size changes from one episode to the next.
_VIMA_SENSORS = ("ee", "frontal_image", "frontal_segmentation", "image", "segmentation")
_VIMA_KEYS = ["action", "info.discount", "info.multimodal_instruction", *(f"observation.{s}" for s in _VIMA_SENSORS)]
_OPTIONS = {"vima_converted_externally_to_rlds": {"keys": _VIMA_KEYS}}


def _description(name: str, row: dict[str, str]) -> str:
    parts = ["A robot dataset from Open X-Embodiment."]
    if row["episodes"]:
        parts.append(f"Episodes by split: {row['episodes']}.")
    if row["cameras"]:
        parts.append(f"Cameras: {row['cameras']}.")
    if name in _BGR_CAMERAS:
        parts.append(f"The colours of {_BGR_CAMERAS[name]} are reported to be in BGR order, and are kept so.")
    return " ".join(parts)


def _disk_bytes(row: dict[str, str], download: int | None) -> int | None:
    """The split `train` with raw frames. Fields that the table leaves out can make the download the better estimate."""
    frame_bytes = sum(math.prod(map(int, camera.partition(":")[2].split("x"))) for camera in row["cameras"].split())
    return max(int(row["frames"]) * frame_bytes, download or 0) if row["frames"] else None


def _specs() -> Iterator[DatasetSpec]:
    for row in read_table("openx_datasets.csv"):
        name, version = row["id"].partition("/")[0], row["version"]
        counts = {split: int(count) for split, count in (cell.split(":") for cell in row["episodes"].split())}
        # The reported size covers all splits, and a load fetches only one.
        share = counts["train"] / sum(counts.values()) if counts else 1
        size = int(float(row["size_gib"]) * share * 2**30) if row["size_gib"] else None
        dtype, _, width = row["action"].partition(":")
        yield DatasetSpec(
            id=row["id"],
            family="openx",
            format="rlds",
            revision=version,
            aliases=(f"{name}/{version}",) if row["id"] == name else (),
            origins=tuple(Origin(f"{host}/{name}/{version}/", size=size) for host in _HOSTS),
            options=_OPTIONS.get(name, {}),
            description=_description(name, row),
            licence="CC BY 4.0 (the collection's licence; a contributor's own terms may differ)",
            citation=(
                "Open X-Embodiment Collaboration. Open X-Embodiment: Robotic Learning Datasets and RT-X Models. "
                "2023. arXiv:2310.08864; and the dataset's authors"
            ),
            action_space=spaces.box((int(width),), dtype) if width.isdigit() else None,
            episodes=counts.get("train"),
            disk_bytes=_disk_bytes(row, size),
            # Both keep the source's image files, which are nearly all of it.
            disk_bytes_by_images=dict.fromkeys(("compressed", "video"), size) if size and row["cameras"] else {},
        )


FAMILY = Family(name="openx", specs=_specs)
