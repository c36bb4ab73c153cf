"""Elements, tables and pages."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from markupsafe import Markup

from rlhub.core.wording import printable


def _asset(name: str) -> str:
    return files("rlhub.reporting.html").joinpath(name).read_text("utf-8")


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element. Attribute names are written with underscores, and children that are None are left out."""
    listed = Markup().join(
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), printable(str(value)))
        for key, value in attributes.items()
    )
    texts = (child if isinstance(child, Markup) else printable(str(child)) for child in children if child is not None)
    return Markup("<{0}{1}>{2}</{0}>").format(name, listed, Markup().join(texts))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", name) for name in header)), *lines)


def definitions(named: Mapping[str, Any]) -> Markup:
    """A definition list of the names whose values are known."""
    known = {name: value for name, value in named.items() if value not in (None, "")}
    return tag("dl", *(tag("dt", name) + tag("dd", value) for name, value in known.items()))


def figure(caption: str, *content: Markup) -> Markup:
    return tag("figure", tag("figcaption", caption), *content)


def row(items: Iterable[Markup]) -> Markup:
    return tag("div", *items, class_="row")


def section(title: str, *content: Markup | None) -> Markup:
    return tag("section", tag("h2", title), *content)


def fragment(*content: Markup | None) -> Markup:
    """A styled piece for a notebook. It needs no script."""
    return tag("style", Markup(_asset("style.css"))) + tag("div", *content, class_="rlhub")


def page(title: str, *content: Markup | None) -> str:
    """A whole page, whose policy lets it load nothing and run only its own script."""
    script = _asset("player.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><meta http-equiv="Content-Security-Policy" content="{}">'
        '<link rel="icon" href="data:,">'
    ).format(policy)
    body = tag("body", tag("main", fragment(tag("h1", title), *content)), tag("script", Markup(script)))
    return "<!doctype html>" + str(tag("html", tag("head", head, tag("title", title)), body, lang="en"))
