"""Virtual environments that hold just what an install line brings. They link to this one's packages, to save GBs."""

import shlex
import venv
from importlib.metadata import PackageNotFoundError, distribution

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.cases import ROOT

_ONLY_BESIDE_A_GPU = {"tensorrt-cu13"}


def environment_for(install_line, folder):
    """The Python of a new environment, as `pip install ...` in rpnkit's folder would leave it."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "rpnkit").symlink_to(ROOT / "rpnkit")
    for installed in _closure(_requirements(install_line)):
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():  # several packages may share a namespace
                (packages / name).symlink_to(installed.locate_file(name))
    return folder / "bin/python"


def _requirements(install_line):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for word in shlex.split(install_line.removeprefix("pip install ")):
        if word.startswith("."):
            extras = Requirement("rpnkit" + word[1:]).extras
            lines = project["dependencies"] + [
                line for extra in extras for line in project["optional-dependencies"][extra]
            ]
            yield from _that_apply(lines, extra="")
        else:
            yield Requirement(word)


def _that_apply(lines, extra):
    requirements = map(Requirement, lines or [])
    return [one for one in requirements if one.marker is None or one.marker.evaluate({"extra": extra})]


def _closure(requirements):
    waiting, seen = list(requirements), set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        try:
            installed = distribution(name)
        except PackageNotFoundError:
            if name in _ONLY_BESIDE_A_GPU:
                continue
            raise
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += _that_apply(installed.requires, extra)
                yield installed
