"""Which columns are categories although they look like numbers."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rlhub.core.format import Conversion
from rlhub.core.guesses import with_option
from rlhub.core.wording import listed
from rlhub.errors import FormatError, UsageError, unknown_choice

from .._common.field_names import Fields, find_fields
from .cells import Cells, words
from .columns import Table


def stated_categories(conversion: Conversion) -> list[str]:
    """The names in the option `categories`: a list, or text with commas between them."""
    stated = conversion.options.get("categories", [])
    names = stated.split(",") if isinstance(stated, str) else stated if isinstance(stated, list) else [stated]
    return [text for name in names if (text := str(name).strip())]


def declared_categories(table: Table, conversion: Conversion) -> set[str]:
    """The columns that the user or the file calls categorical. An empty option overrules the file."""
    stated = stated_categories(conversion)
    return {*stated, *table.categories} if stated or "categories" not in conversion.options else set()


def kept_as_written(names: Sequence[str], conversion: Conversion) -> set[str]:
    """Among a text file's columns, the stated categories and their counterparts in the next observation."""
    stated = {name.lower() for name in stated_categories(conversion)}
    kept = {name for name in names if name.lower() in stated}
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
    for name in stated_categories(conversion):
        if name not in possible:
            raise unknown_choice("column for categories", name, possible)
        if name in table.labels:
            raise UsageError(f"The file declares the categories of {name!r} itself. Leave it out of categories.")
    declared = declared_categories(table, conversion)
    found = {name for name in observed if name in declared or table.has_words(name)}
    _check_numbers(table, [name for name in observed if name not in found], conversion)
    return found


def _check_numbers(table: Table, names: Sequence[str], conversion: Conversion) -> None:
    """Each message has one option that settles all such columns, since a second would replace the first."""
    texts, errors = [name for name in names if table.is_typed_text(name)], {}
    for name in names:
        try:
            table.shape(name)
        except FormatError as error:
            errors[name] = error

    def option(more: Iterable[str]) -> str:
        return with_option("categories", [*stated_categories(conversion), *more])

    if errors:
        first = next(iter(errors.values()))
        raise FormatError(f"{first} If each value names a category, pass {option(errors)}.") from first
    if "categories" not in conversion.options and (digits := [name for name in texts if not table.shape(name)]):
        conversion.warn(
            f"The text in {listed(map(repr, digits))} was read as numbers. {with_option('categories', '')} confirms "
            f"that. If each value names a category, as a postcode does, pass {option(digits)}."
        )
