"""Gen-DGRL: an archive of real bigfish frames."""

import io
import tarfile
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.formats import Case


def _decode(path: Path) -> None:
    with tarfile.open(path, "r|xz") as archive:
        for member in archive:
            np.load(io.BytesIO(archive.extractfile(member).read()), allow_pickle=True)  # It was recorded here.


CASES = [Case("gendgrl", lambda _folder: data.procgen_archive(), _decode)]
