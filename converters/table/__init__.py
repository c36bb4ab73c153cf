"""Tables of transitions: CSV, TSV, JSON Lines or parquet, as one file or a folder of parts."""

from collections.abc import Iterator

from rlhub.core.episode import Block
from rlhub.core.format import Conversion, Format
from rlhub.core.source import Source

# The readers are imported late, since every load imports this module and few read a table.


def _detect(source: Source) -> bool:
    from .files import holds_table

    return holds_table(source)


def _read(source: Source, conversion: Conversion) -> Iterator[Block]:
    from .episodes import blocks
    from .files import read_table

    return blocks(read_table(source, conversion), source.name, conversion)


FORMAT = Format(
    name="table",
    version=2,
    detect=_detect,
    read=_read,
    options=("map", "split", "decimal", "delimiter", "encoding"),
    priority=-20,
)
