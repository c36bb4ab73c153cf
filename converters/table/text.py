"""Text files as lines, in whichever encoding and compression they were saved, and JSON records in them."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO, cast

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.source import Source
from rlhub.errors import DamagedFileError, FormatError, UsageError

from .._common.decompress import ChunkReader, decompressed_head
from .cells import Cells, from_values
from .columns import Batch

BATCH_CHARACTERS = 1 << 21
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_REMARKS = ("//", "#", "```")


def _encoding(head: bytes) -> str:
    if marked := next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[0:64:2].count(0), head[1:64:2].count(0)
    if (even + odd) * 4 > len(head[:64]) and not (even and odd):
        return "utf-16-be" if even else "utf-16-le"
    return "utf-8-sig"


def text_head(source: Source, name: str) -> str:
    """The start of a file as text, or "" if it is no text."""
    head = decompressed_head(source.head(name))[: 1 << 16]
    text = head.decode(_encoding(head), "replace")
    return "" if len(re.findall("[\0-\x08\x0e-\x1f]", text[:2048])) * 50 > len(text[:2048]) else text


class Lines:
    """A file's lines, each ending in a plain line feed, and how many have been read."""

    def __init__(self, source: Source, name: str, conversion: Conversion) -> None:
        self.file, self.count = source.label(name), 0
        self._conversion = conversion
        stated = conversion.options.get("encoding")
        self._encoding = str(stated or _encoding(decompressed_head(source.head(name))))
        errors = "surrogateescape" if self._encoding == "utf-8-sig" and not stated else "strict"
        self._content = ChunkReader(source.chunks(name), self.file)
        try:
            self._text = io.TextIOWrapper(cast(BinaryIO, self._content), self._encoding, errors)
        except LookupError:
            raise UsageError(f"Unknown encoding {stated!r}. Name one such as utf-8, cp1251 or shift_jis.") from None

    def read(self, characters: int) -> list[str]:
        """Whole lines of about this many characters together; none at the end."""
        self._content.begin_piece()
        try:
            lines = self._text.readlines(characters)
        except UnicodeError as error:
            raise FormatError(
                f"{self.file} is not {self._encoding} after line {self.count} ({error}). Check that it is "
                "complete, or name its encoding with --format-option encoding=NAME."
            ) from error
        self.count += len(lines)
        return lines if all(map(str.isascii, lines)) else [self._repaired(line) for line in lines]

    def _repaired(self, line: str) -> str:
        if not _UNDECODED.search(line):
            return line.lstrip("\ufeff")
        self._conversion.note(
            "Text that is not UTF-8 was read as Windows-1252. --format-option encoding=NAME names another encoding."
        )
        return line.encode(errors="surrogateescape").decode("cp1252", "replace")

    def close(self) -> None:
        self._text.close()


def _without_remarks(text: str) -> str:
    return re.sub(r"\A(\s*(//|#|```)[^\r\n]*)*\s*", "", text)


def is_json(head: str) -> bool:
    """Whether a text starts as JSON Lines do, or as one array of objects."""
    return bool(re.match(r'(\[\s*)?\{\s*"', _without_remarks(head)))


def is_json_table(head: str) -> bool:
    """Whether it starts with a record, unlike a settings file, which has one object over many lines."""
    return is_json(head) and not re.match(r"\{\s*[\r\n]", _without_remarks(head))


def json_batches(source: Source, name: str, conversion: Conversion) -> Iterator[Batch]:
    """A row for each line, or for each member of one array."""
    with closing(Lines(source, name, conversion)) as lines:
        if _without_remarks(text_head(source, name)).startswith("["):
            yield _array_batch("".join(lines.read(-1)), lines.file)
            return
        while texts := lines.read(BATCH_CHARACTERS):
            numbered = enumerate(texts, lines.count - len(texts) + 1)
            kept = {n: text for n, text in numbered if not text.isspace() and not text.startswith(_REMARKS)}
            records = [_record(text, lines.file, number) for number, text in kept.items()]
            yield Batch(columns=_columns(records, ""), file=lines.file, lines=np.array(list(kept)))


def _record(text: str, file: str, line: int) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        if not text.endswith("\n"):
            raise DamagedFileError(f"{file} is cut short in line {line}. Get a fresh copy, or delete it.") from error
        reason = getattr(error, "msg", "nested too deeply")
        raise FormatError(f"{file}, line {line} is not JSON ({reason}). Write one object on each line.") from error
    if not isinstance(record, dict):
        raise FormatError(f"{file}, line {line} is no JSON object. Write each row as one, with names as keys.")
    return record


def _array_batch(text: str, file: str) -> Batch:
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    records, lines = [], []
    line, counted, position = 1, 0, len(text) - len(_without_remarks(text)) + 1
    while True:
        position += len(match[0]) if (match := between.match(text, position)) else 0
        line, counted = line + text.count("\n", counted, position), position
        if not text.startswith("{", position):
            break
        try:
            record, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            raise FormatError(f"{file} is not JSON ({error}). Check that it is complete.") from error
        records.append(record)
        lines.append(line)
    if text[position:].strip().rstrip("`").strip() != "]":
        raise FormatError(f"{file}, line {line}: the array should hold only objects, and be all that the file has.")
    return Batch(columns=_columns(records, ""), file=file, lines=np.array(lines))


def _columns(records: list[dict[str, Any]], prefix: str) -> dict[str, Cells]:
    columns: dict[str, Cells] = {}
    for key in dict.fromkeys(key for keys in dict.fromkeys(map(tuple, records)) for key in keys):
        values = [record.get(key) for record in records]
        if set(map(type, values)) - {type(None)} == {dict}:
            columns |= _columns([value or {} for value in values], f"{prefix}{key}/")
        else:
            columns[prefix + key] = from_values(values)
    return columns
