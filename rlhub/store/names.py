"""Field names as file names that tensordict, and every file system, take as they are."""

import hashlib
import re

from rlhub.core.trees import Key

_TENSORDICT_RESERVED = {"shape", "device", "_type", "_class", "_format_version", "_names"}
_WINDOWS_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST = 100


def _escaped(name: str, unsafe: str) -> str:
    def in_hex(match: re.Match[str]) -> str:
        return "".join(f"~{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    return re.sub(unsafe, in_hex, name)


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]


def escape(name: str) -> str:
    """A field's name as a file name. `~XX` stands for a UTF-8 byte, and a reserved name gets a `~` at its end."""
    escaped = _escaped(name, r"[^A-Za-z0-9_.-]|^\.|\.$|\.(?=(?i:memmap|json)$)")
    if _WINDOWS_RESERVED.fullmatch(escaped):
        escaped = _escaped(escaped, "^.")
    if len(escaped) > _LONGEST:
        return f"{escaped[: _LONGEST - 18]}~~{_digest(name)}"
    return f"{escaped}~" if not name or name in _TENSORDICT_RESERVED else escaped


class Paths:
    """Gives each key its path in the store, distinct also where file names ignore letter case."""

    def __init__(self) -> None:
        self._owners: dict[tuple[Key, str], str] = {}

    def of(self, key: Key) -> Key:
        path = []
        for depth, name in enumerate(key):
            escaped = escape(name)
            if self._owners.setdefault((key[:depth], escaped.lower()), name) != name:
                escaped += f"~~{_digest(name)}"
            path.append(escaped)
        return tuple(path)
