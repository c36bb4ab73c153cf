"""Tables of transitions: CSV, TSV, JSON Lines or parquet, as one file or a folder of parts."""

from collections.abc import Iterator

from rlhub.conversion import Conversion, Format
from rlhub.episode import Block
from rlhub.source import Source

# The readers are imported late, since every load imports this module and few read a table.


def _detect(source: Source) -> bool:
    from ._table_files import holds_table

    return holds_table(source)


def _read(source: Source, conversion: Conversion) -> Iterator[Block]:
    from ._table_blocks import blocks
    from ._table_files import read_table

    return blocks(read_table(source, conversion), source.name, conversion)


FORMAT = Format(
    name="table",
    version=1,
    detect=_detect,
    read=_read,
    options=("map", "split", "decimal", "delimiter", "encoding"),
    priority=-20,
)
