"""What is installed, and whether it works. No package is imported into this process, since one may crash it."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from rlhub.core.threads import cores, ordered_map

_COMPILED = {
    "numpy": "numpy",
    "torch": "torch",
    "tensordict": "tensordict",
    "numba": "numba",
    "h5py": "h5py",
    "zarr": "zarr",
    "pyarrow": "pyarrow",
    "av": "av",
    "pillow": "PIL.Image",
    "torchrl": "torchrl",
}
"""The packages whose compiled parts can clash, each with a module that loads them."""
_DEVELOPMENT_EXTRAS = ("test", "lint")


@dataclass(frozen=True)
class Package:
    name: str
    version: str | None
    extra: str | None
    problems: list[str]


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _requirements(name: str, extra: str = "") -> Iterator[Requirement]:
    for line in metadata.requires(name) or ():
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            yield requirement


def _clash(owner: str, requirement: Requirement) -> list[str]:
    version = _version(requirement.name)
    if version and requirement.specifier.contains(version, prereleases=True):
        return []
    found = f"{version} is installed" if version else "it is not installed"
    return [f"{owner} needs {requirement.name}{requirement.specifier}, and {found}"]


def _import_failure(module: str) -> list[str]:
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", f"import {module}"], capture_output=True, timeout=120, check=False
        )
    except subprocess.TimeoutExpired:
        return [f"import {module} hangs"]
    complaint = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return [f"import {module} fails: {complaint or f'exit status {result.returncode}'}"] if result.returncode else []


def _examined(wanted: tuple[Requirement, str | None]) -> Package:
    requirement, extra = wanted
    name, version = requirement.name, _version(requirement.name)
    problems = _clash("rlhub", requirement) if version or not extra else []
    if version:
        problems += [problem for own in _requirements(name) for problem in _clash(f"{name} {version}", own)]
        problems += _import_failure(_COMPILED[name]) if name in _COMPILED else []
    return Package(name, version, extra, problems)


def packages() -> list[Package]:
    """rlhub's dependencies, then those of its extras."""
    core = list(_requirements("rlhub"))
    wanted: list[tuple[Requirement, str | None]] = [(requirement, None) for requirement in core]
    for extra in metadata.metadata("rlhub").get_all("Provides-Extra") or ():
        if extra not in _DEVELOPMENT_EXTRAS:
            wanted += [(requirement, extra) for requirement in _requirements("rlhub", extra) if requirement not in core]
    return list(ordered_map(_examined, wanted, ahead=cores()))
