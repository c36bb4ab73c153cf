"""A Griffe extension that shows the docstrings' doctests as code in the reference."""

import re

import griffe


class Doctests(griffe.Extension):
    """Griffe reads doctests only under `Examples:`. Under `Example:`, Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
