"""MkDocs hooks that bring `examples/` into the site, so that one link works both there and on GitHub."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
EXAMPLE_SUFFIXES = {".ipynb", ".md", ".py", ".toml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the examples to the site's files."""
    for path in sorted((ROOT / "examples").rglob("*")):
        if path.suffix in EXAMPLE_SUFFIXES:
            address = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, address, abs_src_path=str(path), inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Shorten the links between `docs/` and `examples/`, since the site's root is `docs/`."""
    return markdown.replace("../examples/", "examples/").replace("../docs/", "../")
