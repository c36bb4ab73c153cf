"""Which columns are categories, even where they look like numbers, and doubts about their labels."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from rlhub.core.format import Conversion
from rlhub.core.guesses import with_option
from rlhub.core.trees import Array
from rlhub.core.wording import listed
from rlhub.errors import FormatError, UsageError, unknown_choice

from .._common.field_names import Fields, find_fields
from .cells import Cells, words
from .columns import Table

_WITH_UNIT = re.compile(r"[-+]?[$\u20ac\xa3]?\s*-?\d[\d.,]*\s*\D*")


def stated_categories(columns: Collection[str], conversion: Conversion) -> list[str]:
    """The names in the option `categories`, a list or text with commas, in the letter case of these columns."""
    stated = conversion.options.get("categories", [])
    names = stated.split(",") if isinstance(stated, str) else stated if isinstance(stated, list) else [stated]
    spelt = {column.lower(): column for column in columns}
    return [text if text in columns else spelt.get(text.lower(), text) for name in names if (text := str(name).strip())]


def is_declared(table: Table, name: str, conversion: Conversion) -> bool:
    """Whether the user or the table calls a column categorical. An empty option overrules the table.

    A file's numbers stay numbers until the user names them, since programs and digests of release 0.1 rely on that.
    """
    stated = stated_categories(table.names, conversion)
    if name in stated or name not in table.categories:
        return name in stated
    is_overruled = "categories" in conversion.options and not stated
    return (table.is_frame and not is_overruled) or not table.has_only_numbers(name)


def kept_as_written(names: Sequence[str], conversion: Conversion) -> set[str]:
    """Among a text file's columns, the stated categories and their counterparts in the next observation."""
    kept = set(stated_categories(names, conversion))
    if kept:
        with suppress(FormatError):  # That is reported once all files are read.
            fields = find_fields(names, conversion.options.get("map"))
            pairs = zip(fields.get("observation", ()), fields.get("next_observation", ()), strict=False)
            kept |= {following for name, following in pairs if name in kept}
    return kept


def as_categories(texts: Sequence[str]) -> Cells:
    """Cells as they are written, except that 3.0 is 3: pandas writes the one where a column has gaps."""
    labels = {text: re.sub(r"^\s*(-?\d+)\.0\s*$", r"\1", text) for text in set(texts)}
    return words(list(map(labels.__getitem__, texts)))


def in_order(labels: Iterable[str]) -> list[str]:
    """Sorted, and by value if all are numbers."""
    found = sorted(labels)
    return sorted(found, key=float) if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label) for label in found) else found


def categorical_columns(table: Table, fields: Fields, conversion: Conversion) -> set[str]:
    """The observation's columns that hold words, or that the file or the user declares to be categories."""
    observed, actions = fields["observation"], fields.get("action", [])
    possible = [*observed, *(actions if len(actions) == 1 else ())]
    for name in stated_categories(table.names, conversion):
        if name not in possible:
            raise unknown_choice("column for categories", name, possible)
        if name in table.labels:
            raise UsageError(f"The file declares the categories of {name!r} itself. Leave it out of categories.")
    found = {name for name in observed if table.has_words(name) or is_declared(table, name, conversion)}
    _check_numbers(table, [name for name in observed if name not in found], conversion)
    return found


def _check_numbers(table: Table, names: Sequence[str], conversion: Conversion) -> None:
    """Each message has one option that settles all such columns, since a second would replace the first."""
    doubtful, errors = [name for name in names if name in table.categories or table.is_typed_text(name)], {}
    for name in names:
        try:
            table.shape(name)
        except FormatError as error:
            errors[name] = error

    def option(more: Iterable[str]) -> str:
        return with_option("categories", [*stated_categories(table.names, conversion), *more])

    if errors:
        first = next(iter(errors.values()))
        raise FormatError(f"{first} If each value names a category, pass {option(errors)}.") from first
    if "categories" not in conversion.options and (digits := [name for name in doubtful if not table.shape(name)]):
        conversion.warn(
            f"The text or categories in {listed(map(repr, digits))} were read as numbers. "
            f"{with_option('categories', '')} confirms that. If each value names a category, as a postcode does, pass "
            f"{option(digits)}."
        )


def check_units(table: Table, name: str, texts: Array, conversion: Conversion) -> None:
    row = int(table.gaps(name).argmin())
    text = texts[row]
    has_unit = isinstance(text, str) and _WITH_UNIT.fullmatch(text)
    if has_unit and not (conversion.options.get("discrete") or is_declared(table, name, conversion)):
        conversion.warn(
            f"{table.place(row, name)}: {text!r} was read as a word, like the rest of its column. "
            "If these are numbers, take the unit out of the cells."
        )


def look_alikes(labels: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs of labels that may be one. They are never merged: in chess, Bxc4 and bxc4 are two moves."""
    first: dict[str, str] = {}
    for label in labels:
        other = first.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label, label)
        if other != label:
            yield other, label


def warn_of_spellings(
    table: Table, name: str, texts: list[str], pair: tuple[str, str], kind: str, conversion: Conversion
) -> None:
    rarer = min((one for one in pair if one in texts), key=texts.count, default=texts[0])
    conversion.warn(
        f"{table.place(texts.index(rarer), name)}: {pair[0]!r} and {pair[1]!r} were kept as two {kind}. "
        "If they are one, spell them alike."
    )
