"""Tables of transitions: CSV, TSV, JSON Lines, parquet, Arrow or Excel, as one file or a folder of parts."""

from collections.abc import Iterator

from rlhub.core.episode import Block, Episode
from rlhub.core.format import Conversion, Format
from rlhub.core.source import Source

from .options import LAYOUT_OPTIONS, TEXT_OPTIONS

# The readers are imported late, since every load imports this module and few read a table.


def _detect(source: Source) -> bool:
    from .files import holds_table

    return holds_table(source)


def _read(source: Source, conversion: Conversion) -> Iterator[Episode | Block]:
    from .episodes import read_parts
    from .files import table_parts
    from .parts import of_split

    parts = table_parts(source, conversion)
    return read_parts(parts, of_split(parts, conversion.options.get("split")), source.name, conversion)


FORMAT = Format(
    name="table",
    version=4,
    detect=_detect,
    read=_read,
    options=(*LAYOUT_OPTIONS, *TEXT_OPTIONS),
    priority=-20,
)
