"""Reading a TOML, YAML or JSON file of settings into a dict."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlhub.errors import UsageError


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """JSON's and YAML's readers would keep the last of two equal keys in silence."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key} is there twice")
        found[key] = value
    return found


def _json(data: bytes) -> Any:
    return json.loads(data, object_pairs_hook=_unique)


def _toml(data: bytes) -> Any:
    text = data.decode("utf-8-sig")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Its message has a line's number and no key, so the line is shown too.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise ValueError(f"{error}, in `{line.strip():.80}`") from error


def _yaml(data: bytes) -> Any:
    import yaml  # Here, since every command imports this module and few need it.

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(data, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace('in "<byte string>", ', "at ")) from error


_READERS = {".toml": _toml, ".yaml": _yaml, ".yml": _yaml, ".json": _json}


def read_config(path: Path) -> dict[str, Any]:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"The suffix of {path} does not tell its format. End its name in {', '.join(_READERS)}.")
    try:
        content = reader(path.expanduser().read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path after --config.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid {path.suffix[1:].upper()}. Correct this: {error}") from error
    if not content or not isinstance(content, dict):
        raise UsageError(f"{path} holds no keys. It should name settings and options, such as steps and algo.")
    return {str(key): value for key, value in content.items()}
