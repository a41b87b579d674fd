"""However a command ends, there is one message or none, and the old files are whole."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from rpnkit.cli import main
from support.cases import ROOT, small_spec
from tests.cli.running import rpnkit, rpnkit_process
from tests.cli.small import QUICK, assert_refused, contents, fill_folder

# `inspect`, made to run some code of the test's. `stop()` sends the signal.
PROGRAM = """
import os, sys, time
import rpnkit.cli.inspect
from rpnkit.files import atomic_output, write_file

def stop():
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(0.01)

def swallow():
    try:
        stop()
    except BaseException:
        pass

class Finalized:
    __del__ = lambda self: stop()

def inspect():
    exec(sys.argv[2])

rpnkit.cli.inspect.inspect = inspect
rpnkit.cli.main(["inspect"])
"""
CASES = {
    "while writing": "with atomic_output('model') as scratch: scratch.write_text('half'); stop()",
    "swallowed before writing": "swallow(); write_file('model', 'new')",
    "swallowed before long work": "swallow()\nwhile True: time.sleep(0.01)",
    "in a finalizer": "Finalized(); write_file('model', 'new')",
    "turned into an error": "try: stop()\nexcept BaseException: raise RuntimeError('The export failed.') from None",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_python(*arguments, ignoring=()):
    def set_signals():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number in ignoring else signal.SIG_DFL)

    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, preexec_fn=set_signals)


@pytest.mark.parametrize(
    ("number", "case"),
    [*((signal.SIGINT, case) for case in CASES), (signal.SIGTERM, "while writing"), (signal.SIGHUP, "while writing")],
)
def test_a_signal_always_stops_and_keeps_the_old_file(number, case):
    Path("model").write_text("old")
    done = run_python(PROGRAM, int(number), CASES[case])
    assert (done.returncode, done.stderr, contents(".")) == (128 + number, "", {Path("model"): b"old"})


def test_under_nohup_a_hangup_is_ignored():
    done = run_python(PROGRAM, int(signal.SIGHUP), "stop(); write_file('model', 'new')", ignoring=[signal.SIGHUP])
    assert done.returncode == 0 and Path("model").read_text() == "new"


def test_ctrl_c_while_the_command_loads_prints_nothing():
    done = run_python(
        "import os, sys\n"
        "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'typer' and os.kill(os.getpid(), 2))\n"
        "import rpnkit.__main__"
    )
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: cv2.resize(np.zeros((2, 2), "f"), (2**30, 2**28)), "Error: Out of memory."),
        (lambda: np.empty(2**60, np.uint8), "Error: Out of memory."),
        (lambda: {}["key"], "Error: rpnkit did not expect this KeyError, from test_stopping.py"),
    ],
)
def test_any_exception_is_one_message(monkeypatch, capsys, fault, message):
    monkeypatch.setattr("rpnkit.report.description.describe_file", lambda path: fault())
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "model.onnx"])
    printed = capsys.readouterr().err
    assert printed.startswith(message) and "Traceback" not in printed


@pytest.mark.parametrize(
    "arguments",
    [
        ["export", "spec.json", "-o", "loop"],
        ["export", "spec.json", "-o", "loop/a.onnx"],
        ["export", "loop", "-o", "a.onnx"],
        ["inspect", "loop"],
        ["bench", "rpn.onnx", "--json", "loop", *QUICK],
        ["bench", "rpn.onnx", "--data", "loop", *QUICK],
        ["deploy", "rpn.onnx", "--data", "heads.npz", "-o", "loop"],
        ["run", "toy.onnx", "photo.png", "-o", "loop"],
        ["package", ROOT / "tests/data/format_1/detector.onnx", "-o", "loop"],
    ],
)
def test_a_loop_of_links_is_refused_by_its_name(arguments):
    fill_folder()
    Path("loop").symlink_to("loop")
    assert_refused(rpnkit(*arguments), "loop")


def test_a_file_over_two_gibibytes_is_not_called_truncated():
    with Path("large.onnx").open("wb") as file:
        file.truncate(2**31 + 1)  # sparse
    assert_refused(rpnkit("inspect", "large.onnx"), "at most 2 GiB")


@pytest.mark.slow
def test_a_command_that_loaded_pytorch_ends_quietly(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(small_spec().to_dict()))
    result = rpnkit_process("export", "spec.json", "-o", "model.onnx", cwd=tmp_path)
    assert (result.status, result.err) == (0, "Tracing...\nChecking...\n")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["mine.py:build", "mine:build"])
def test_a_file_that_the_users_code_leaves_open_is_written(tmp_path, source):
    (tmp_path / "mine.py").write_text("log = open('log.txt', 'w')\ndef build(): log.write('built')")
    assert rpnkit_process("export", source, "-o", "model.onnx", cwd=tmp_path).status == 2
    assert (tmp_path / "log.txt").read_text() == "built"
