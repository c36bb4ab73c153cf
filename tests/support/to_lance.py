"""A program that copies a LeRobot v3.0 folder to Lance storage in several ways, each into a folder beside it.

It runs apart from the tests, since a process that has imported Lance warns at every fork.
"""

import json
import shutil
import sys
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.parquet as pq

THRESHOLDS = {
    "inline": {},
    "packed": {"inline_size_threshold": 1},
    "dedicated": {"inline_size_threshold": 1, "dedicated_size_threshold": 2},
}


def convert(root, name, thresholds, blob=Path.read_bytes, **options):
    out = root.with_name(name)
    shutil.copytree(root / "meta", out / "meta")
    info = json.loads((root / "meta/info.json").read_text())
    (out / "meta/info.json").write_text(json.dumps(info | {"storage_format": "lance"}))
    rows = pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))
    rows = rows.rename_columns([column.replace(".", "_") for column in rows.column_names])
    frames = lance.write_dataset(rows, out / "frames.lance", max_rows_per_file=7)
    files = sorted(root.glob("videos/*/*/*.mp4"))
    places = [(file.parts[-3], int(file.parent.name[-3:]), int(file.stem[-3:])) for file in files]
    videos = pa.table(list(zip(*places, strict=True)), names=["video_key", "chunk_index", "file_index"])
    videos = videos.append_column(
        lance.blob_field("video_bytes", **thresholds), lance.blob_array(list(map(blob, files)))
    )
    lance.write_dataset(videos, out / "videos.lance", max_rows_per_file=3, data_storage_version="2.2", **options)
    return frames


def main(root):
    for name, thresholds in THRESHOLDS.items():
        convert(root, name, thresholds)
    convert(root, "linked videos", {}, Path.as_uri, allow_external_blob_outside_bases=True)
    convert(root, "linked rows", {}).add_bases([lance.DatasetBasePath(str(root), name="elsewhere")])
    convert(root, "a row deleted", {}).delete("index = 6")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
