"""What holds for every command, and the two small ones: `export` and `inspect`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from rpnkit import __version__
from rpnkit.cli.app import app
from rpnkit.runtime import read_spec
from support.cases import ROOT
from tests.cli.running import rpnkit, rpnkit_process
from tests.cli.small import QUICK, assert_refused, contents, fill_folder, read_json
from tests.runtime.specs import detector_spec, toy_detector

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_folder()


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "rpnkit", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "pydantic", "rich"}),
        (["deploy", "--help"], {"numpy", "rich"}),
        (["inspect", "rpn.onnx"], {"torch", "onnxruntime", "jinja2", "cv2", "triton"}),
        (["bench", "toy.onnx", *QUICK], {"torch", "jinja2", "triton"}),
        (["bench", "rpn.onnx", "--no-pytorch", *QUICK], {"torch", "cv2"}),
    ],
)
def test_a_command_imports_only_what_it_uses(arguments, unwanted):
    imported = imported_by(*arguments)
    assert "typer" in imported and not unwanted & imported


@pytest.mark.parametrize(
    ("arguments", "without", "extra"),
    [
        (["demo"], "torch", "export"),
        (["demo"], "torchvision", "export"),
        (["export", "spec.json", "-o", "a.onnx"], "torch", "export"),
        (["export", "spec.json", "-o", "a.onnx"], "onnxscript", "export"),
        (["deploy", "spec.json", "--data", "heads.npz", "-o", "out"], "torch", "export"),
        (["deploy", "spec.json", "--data", "heads.npz", "-o", "out"], "onnxscript", "export"),
        (["deploy", "rpn.onnx", "--data", "heads.npz", "-o", "out"], "onnxruntime", "cpu"),
        (["bench", "rpn.onnx"], "onnxruntime", "cpu"),
    ],
)
def test_a_missing_extra_gets_its_install_line(monkeypatch, arguments, without, extra):
    monkeypatch.setitem(sys.modules, without, None)
    assert_refused(rpnkit(*arguments), f"pip install '.[{extra}]'")


def test_a_package_that_is_there_but_broken_is_named():
    Path("torch.py").write_text("raise ImportError('libtorch_cpu.so: cannot open shared object file')")
    assert_refused(rpnkit_process("export", "spec.json", "-o", "a.onnx"), "libtorch_cpu.so")


def test_the_version_is_printed_and_a_wrong_option_exits_2():
    assert rpnkit("--version")[:2] == (0, f"rpnkit {__version__}\n")
    assert_refused(rpnkit("bench", "rpn.onnx", "--thread", 1), "--threads")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_has_every_option_of_every_command(name):
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    (synopsis,) = re.findall(rf"^rpnkit {name} .*(?:\n {{4}}.*)*", manual, re.MULTILINE)
    for group, members in re.findall(r"^([A-Z]+-OPTIONS): (.*(?:\n {4}.*)*)", manual, re.MULTILINE):
        synopsis = synopsis.replace(group, members)
    spellings = [p.opts for p in COMMANDS[name].params if p.param_type_name == "option"]
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", synopsis)) == {min(opts, key=len) for opts in spellings}
    assert [opts for opts in spellings if f"`{min(opts, key=len)}" not in manual] == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_unicode_reaches_the_terminal_and_both_reports():
    name = os.fsdecode(b"caf\xe9")
    Path("heads.npz").rename(f"{name}.npz")
    result = rpnkit_process("deploy", "rpn.onnx", "--data", f"{name}.npz", "-o", name, "--lowering", "fused", *QUICK)
    assert result.status == 0 and "caf" in result.out
    assert "caf" in read_json(f"{name}/report.json")["models"][0]["parity"]["images"][0]["name"]


def test_inspect_shows_the_interface_the_classes_and_what_was_assumed():
    out = rpnkit("inspect", "rpn.onnx").out
    assert all(text in out for text in ("deltas_2: float32 [batch, 12,", "counts: int32 [batch]", "nms_thresh=0.6"))
    names = ["[red]cat[/red]", "é", "\x1b[2J"]
    toy_detector("named.onnx", detector_spec().replace(class_names=names, assumed={"min_size": "96"}))
    out = rpnkit("inspect", "named.onnx").out
    assert r"1: [red]cat[/red], 2: é, 3: \x1b[2J" in out and "  min_size=96\n" in out and "FILE.py:function" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "."], "is not a file"),
        (["inspect", "photo.png"], "not an ONNX model"),
        (["inspect", "cut.onnx"], "truncated"),
        (["inspect", "lone.plan"], "lone.plan.json is missing"),
        (["export", "spec.json", "-o", "spec.json"], "would overwrite"),
        (["export", "spec.json", "-o", "."], "not an ordinary file"),
        (["export", "spec.json", "-o", "a.plan"], "rpnkit build"),
        (["export", "photo.png", "-o", "a.onnx"], "photo.png"),
        (["export", "torchvision:maskrcnn_resnet50_fpn", "-o", "a.onnx"], "--weights"),
        (["export", "spec.json", "--set", "nms_thresh", "-o", "a.onnx"], "KEY=VALUE"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(arguments, cause):
    Path("cut.onnx").write_bytes(Path("rpn.onnx").read_bytes()[:5000])
    Path("lone.plan").write_text("engine")
    before = contents(".")
    assert_refused(rpnkit(*arguments), cause)
    assert contents(".") == before


@pytest.mark.slow
def test_export_takes_its_options_and_a_flattened_file_is_deployed_with_no_engine():
    options = ["--set", "nms_thresh=0.5", "--precision", "fp16", "--inline"]
    assert rpnkit("export", "spec.json", *options, "-o", "new/flat.onnx").out.startswith("Wrote new/flat.onnx")
    spec = read_spec("new/flat.onnx")
    assert (spec.proposals.nms_thresh, spec.precision) == (0.5, "fp16")
    result = rpnkit("deploy", "new/flat.onnx", "--data", "heads.npz", "-o", "out", *QUICK)
    assert result.status == 0 and "not run  build plain engine: The file is flattened" in result.out
