"""Parsing the JSON in which formats and recordings keep their metadata."""

import json
from typing import Any

from rlhub.errors import DamagedFileError, FormatError


def parse_json(text: str | bytes, label: str) -> dict[str, Any]:
    """A JSON object, which all metadata is."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{label} is cut short, or not valid JSON ({error}). Get a fresh copy of it.") from error
    if not isinstance(content, dict):
        raise FormatError(f"{label} should hold a JSON object. Check that it is the right file.")
    return content
