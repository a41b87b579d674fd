"""The package as users install it, outside the checkout. These download from the package index."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
import tomllib

from support.cases import ROOT, SAMPLE, missing, read_case
from support.models import exported, exported_seeded
from support.seeded import write_photos

pytestmark = pytest.mark.slow


def call(*command, folder, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)  # by way of the source archive
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "rpnkit").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert "rpnkit/py.typed" in packed


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(origin, wheel, tmp_path):
    if origin == "git" and not (ROOT / ".git").exists():
        missing("needs a git clone")
    call(sys.executable, "-m", "venv", "env", folder=tmp_path)
    source = wheel if origin == "wheel" else f"git+{ROOT.as_uri()}"
    call("env/bin/pip", "install", "--no-deps", source, folder=tmp_path)
    # The dependencies, several GB, are borrowed. Their folder's own .pth files, which name the checkout, are not read.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in call("env/bin/python", "-c", "import rpnkit; print(rpnkit.__file__)", folder=tmp_path)
    call("env/bin/rpnkit", "demo", folder=tmp_path)
    assert {"model.onnx", "report.html", "report.json"} <= {path.name for path in (tmp_path / "demo").iterdir()}


def test_the_cpu_extra_alone_runs_a_detector_on_python_3_10_with_the_oldest_libraries(wheel, tmp_path):
    photo = write_photos(tmp_path / "photos", 1)[0]
    if not shutil.which("micromamba"):
        missing("needs micromamba, to get Python 3.10")
    call("micromamba", "create", "-yq", "-p", tmp_path / "env", "-c", "conda-forge", "python=3.10", folder=tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = project["dependencies"] + project["optional-dependencies"]["cpu"]
    oldest = [bound.replace(">=", "==") for bound in bounds]
    call(
        sys.executable, "-m", "pip", "--python", "env/bin/python", "install", f"{wheel}[cpu]", *oldest, folder=tmp_path
    )
    call("env/bin/python", "-c", "import torch", folder=tmp_path, status=1)

    def rpnkit(*arguments, status=0):
        return call("env/bin/rpnkit", *arguments, folder=tmp_path, status=status)

    assert wheel.name.split("-")[1] in rpnkit("--version")
    rpnkit("run", exported_seeded(), photo, "-o", "old.json", "--draw", "drawn")
    call(sys.executable, "-m", "rpnkit", "run", exported_seeded(), photo, "-o", "new.json", folder=tmp_path)
    old, new = (json.loads((tmp_path / name).read_text()) for name in ("old.json", "new.json"))
    assert old and [row["bbox"] for row in old] == [pytest.approx(row["bbox"], abs=0.01) for row in new]

    rpn = exported(read_case(SAMPLE).spec)
    saving = ("verify", rpn, "--save-reference", "reference.npz", "--data", SAMPLE)
    call(sys.executable, "-m", "rpnkit", *saving, folder=tmp_path)
    rpnkit("deploy", rpn, "--reference", "reference.npz", "-o", "out", "--seconds", "0.1")
    rpnkit("build", rpn, "--save-onnx", "plain.onnx")
    for command, extra in ((["demo"], "export"), (["build", rpn, "-o", "rpn.plan"], "tensorrt")):
        message = rpnkit(*command, status=2)
        assert f"pip install '.[{extra}]'" in message and "Traceback" not in message
