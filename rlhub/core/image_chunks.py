"""Images in a remote Parquet file. A row group's are compressed together, so they can only be fetched together."""

from dataclasses import dataclass
from typing import Any

from rlhub.core.limits import ARRAY, check_expansion
from rlhub.core.partial_files import PartialFile
from rlhub.core.trees import Array, Deferred
from rlhub.errors import FormatError, damaged, import_extra


@dataclass(frozen=True)
class ImageChunk:
    """The image files that one row group holds in one column. `column` is its path in Parquet's schema."""

    file: str
    version: str
    column: str
    row_group: int
    rows: int
    unpacked_bytes: int

    def images(self, file: PartialFile) -> list[bytes]:
        arrow, parquet = (
            import_extra(name, extra="arrow", purpose="Reading Parquet files")
            for name in ("pyarrow", "pyarrow.parquet")
        )
        check_expansion(file.label, self.unpacked_bytes, file.size, ARRAY)
        try:
            reader = parquet.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
            table = reader.read_row_group(self.row_group, [self.column], use_threads=False)
            images: list[bytes] = table.flatten()[self.column].to_pylist()
        except (arrow.ArrowException, OSError, KeyError) as error:
            raise damaged(file.label, error) from error
        if not all(images) or len(images) != self.rows:
            raise FormatError(
                f"{file.label} cannot be streamed, since {self.column} does not hold an image in every row. "
                "Leave stream=True out to download it"
            )
        return images


class LinkedImage(Deferred):
    """An image that stays in its Parquet file. `decoded` is the dtype and the shape that it is read in."""

    __slots__ = ("chunk", "decoded", "row")

    def __init__(self, chunk: ImageChunk, row: int, decoded: Any) -> None:
        self.chunk, self.row, self.decoded = chunk, row, decoded


def is_linked_image(values: Array) -> bool:
    return values.dtype.hasobject and values.size > 0 and isinstance(values.flat[0], LinkedImage)
