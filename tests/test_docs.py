"""Every code block of the README and the manual runs, in a page's order, and prints what the page says.

A `text` block after a code block is its output. A tutorial's blocks share their names. On other pages each block has
only its own imports.
"""

import contextlib
import inspect
import io
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import rlhub
from rlhub.loading import convert, registry
from rlhub.loading.options import checked_options
from rlhub.loading.request import resolve
from scripts.write_catalogue import PATH, catalogue

from support.hub import Hub
from support.procgen import BIGFISH, procgen_archive, procgen_episode
from support.tutorial_data import serve_what_is_named

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


# Training rounds differently on other processors. So a number with a decimal point may be off by a fifth, or by 0.1.
TOLERANCE = {"rel": 0.2, "abs": 0.1}
DECIMAL = re.compile(r"-?\d+\.\d+")


def is_tutorial(page):
    return page.parent.name == "tutorials"


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def pages_with_code():
    for page in filter(blocks_of, PAGES):
        yield pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if is_tutorial(page) else [])


def assert_same_output(printed, shown):
    """Words and whole numbers must be equal, and other numbers within the tolerance."""
    assert DECIMAL.sub("#", printed).split() == DECIMAL.sub("#", shown).split(), printed
    numbers, shown_numbers = ([float(number) for number in DECIMAL.findall(text)] for text in (printed, shown))
    assert numbers == pytest.approx(shown_numbers, **TOLERANCE), printed


def only_check(source, *, revision=None, stream=False, **options):
    """Stands in for load_dataset where the data cannot be had."""
    options = checked_options(**options)
    if registry.listed_spec(source):
        request = resolve(source, options, revision, stream=stream)
        convert.check_options(registry.find_format(request.spec.format), request)
    else:
        assert re.search(r"[./]", source), f"{source} is neither an id nor a path"
        assert set(options.get("format_options", ())) - {"pattern"} <= {
            name for f in registry.formats().values() for name in f.options
        }


def run_command(line, cli, monkeypatch):
    """Returns what an rlhub command printed."""
    words = shlex.split(line, comments=True)
    with monkeypatch.context() as settings:
        while "=" in words[0]:
            settings.setenv(*words.pop(0).split("=", 1))
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words != ["pip", "install", "."]:  # .ci/check-install does that.
            assert words[0] == "rlhub"
            return cli(*words[1:]).stdout
    return ""


@pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
@pytest.mark.parametrize("page", list(pages_with_code()))
def test_the_code_on_a_page_runs(page, request, cli, mirror, cache, built_in, tmp_path, monkeypatch):
    shutil.copytree(built_in, cache)
    monkeypatch.chdir(tmp_path)
    mirror.add(BIGFISH, procgen_archive([procgen_episode(40, seed) for seed in range(4)]))
    if is_tutorial(page):
        request.getfixturevalue("unpinned")
        serve_what_is_named(page.read_text("utf-8"), mirror, tmp_path)
    if page.parent.name == "formats" or page.name == "video.md":
        Path("log.csv").write_text("angle,speed,torque,reward,done\n0.1,0,1.5,-1,0\n0.2,1,0.5,-1,1\n")
        monkeypatch.setattr(rlhub, "load_dataset", only_check)
    # These libraries could reach their makers from native code, where the guard on sockets does not see it.
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    names, printed = {}, ""
    for language, code in blocks_of(page):
        if language == "text":
            assert_same_output(printed, code)
            continue
        with monkeypatch.context() as settings, Hub() as hub:
            if "rlhub.push" in code:
                settings.delenv("RLHUB_MIRROR")
                settings.setenv("HF_ENDPOINT", hub.url)
                settings.setenv("HF_TOKEN", "hf_stand_in")
            if language == "python":
                names = names if is_tutorial(page) else {}
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(compile(code, str(page), "exec"), names)
                printed = output.getvalue()
                for test in (value for name, value in names.items() if name.startswith("test_")):
                    test(*map(request.getfixturevalue, inspect.signature(test).parameters))
            else:
                assert language in ("sh", "yaml")
                lines = code.splitlines() if language == "sh" else re.findall(r"\$\((rlhub .*)\)", code)
                printed = "".join(run_command(line, cli, monkeypatch) for line in lines)


@pytest.mark.parametrize("printed", ["loss 2.00 at step 10", "loss 1.00 at step 11", "loss nan at step 10", ""])
def test_other_output_than_a_page_shows_is_noticed(printed):
    assert_same_output("loss 1.05 at step 10", "loss 1.00 at step 10")
    with pytest.raises(AssertionError):
        assert_same_output(printed, "loss 1.00 at step 10")


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "reference").glob("*.md"))
    assert set(re.findall(r"^::: rlhub.*\.(\w+)$", text, re.MULTILINE)) >= {*rlhub.__all__, "plugin"}


def test_the_notebook_runs(tmp_path, cache, built_in, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    shutil.copytree(built_in, cache)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("<svg" in data.get("text/html", "") for data in shown) == 2


def test_the_catalogue_is_the_registrys():
    assert PATH.read_text("utf-8") == catalogue(), "Run scripts/write_catalogue.py."


def test_every_format_and_its_options_are_listed():
    text = (ROOT / "docs" / "formats.md").read_text("utf-8")
    for format in registry.formats().values():
        names = {format.name, *format.options} - {"map", "split", "bandit"}  # Those are arguments of their own.
        assert all(f"`{name}`" in text for name in names), format.name


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            text = path.read_text("utf-8") if anchor else ""
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"
