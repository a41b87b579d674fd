import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import onnx
import pytest

from rpnkit.plugins import build, build_job
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.runtime.backends.cuda import Gpu
from rpnkit.runtime.formats.sidecar import is_built_from, read_engine
from support.cases import assert_same_proposals, hard_case, small_spec
from support.models import exported, session
from tests.cli.running import rpnkit, rpnkit_process
from tests.conftest import HAS_GPU
from tests.plugins.test_build import rtx  # noqa: F401 (a fixture)
from tests.runtime.specs import toy_detector

needs_rtx = pytest.mark.usefixtures("rtx")
PLUGIN_ERROR = "[ERROR] Exception caught in get_kernel(): ValueError: bad tile"
NO_TENSORRT = ["tensorrt", "tensorrt_rtx", "polygraphy", "torch"]


@pytest.fixture
def plan(tmp_path):
    """An earlier engine, alone in its folder with its metadata."""
    (tmp_path / "out").mkdir()
    for name in ("model.plan", "model.plan.json"):
        (tmp_path / "out" / name).write_text("old")
    return tmp_path / "out/model.plan"


def is_untouched(plan):
    return [path.read_text() for path in plan.parent.iterdir()] == ["old", "old"]


def site_that_runs(folder, code):
    """A folder for the module path, which makes `code` the first thing that a builder's process does."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(
        f"import json, os, sys, time\nif 'rpnkit.plugins.build_process' in sys.orig_argv:\n    {code}\n"
    )
    return folder / "site"


@pytest.fixture
def builder(tmp_path, monkeypatch):
    """Puts `code` in the place of the builder of a TensorRT with a GPU."""

    def install(code, version="10.13.0"):
        monkeypatch.setattr(build, "find_toolkit", lambda gpu: Toolkit("tensorrt", version, Gpu("L4", 89, 12080)))
        monkeypatch.syspath_prepend(site_that_runs(tmp_path, f"{code}; sys.stdout.flush(); os._exit(0)"))

    return install


@needs_rtx
def test_an_engine_is_built_where_torch_cannot_be_imported(tmp_path, plan):
    site = site_that_runs(tmp_path, "sys.modules['torch'] = None")
    arguments = "build", exported(small_spec()), "-o", plan, "--shape", "objectness_0:[2,3,12,16]", "image_sizes:[2,2]"
    result = rpnkit_process(*arguments, without=["torch"], env=os.environ | {"PYTHONPATH": str(site)})
    assert result.status == 0, result.err
    assert "2x3x12x16 to 2x3x12x16" in result.out and read_engine(plan)[1].lowering in result.out


def test_the_lowered_graph_needs_no_tensorrt_and_gives_the_same_boxes(tmp_path):
    saved, case = tmp_path / "lowered.onnx", hard_case(small_spec(), "ties")
    result = rpnkit_process("build", exported(case.spec), "--save-onnx", saved, "--max-batch", 2, without=NO_TENSORRT)
    assert result.status == 0 and "--maxShapes=objectness_0:2x3x168x168," in result.out
    assert not onnx.load(saved).functions and b"NonMaxSuppression" not in saved.read_bytes()
    assert_same_proposals(session(saved).run(None, case.feeds), case.expected)


@pytest.mark.parametrize("saves", [False, True])
def test_a_missing_tensorrt_gets_the_install_line(tmp_path, plan, saves):
    saving = ["--save-onnx", tmp_path / "lowered.onnx"] if saves else []
    result = rpnkit_process("build", exported(small_spec()), "-o", plan, *saving, without=NO_TENSORRT)
    assert result.status == 2 and "pip install '.[tensorrt]'" in result.err and "pip install '.[rtx]'" in result.err
    assert is_untouched(plan) and (tmp_path / "lowered.onnx").exists() == saves


@pytest.mark.parametrize(("version", "lowering"), [("10.13.0", "fused"), ("10.3.0", "plain")])
def test_the_first_lowering_that_tensorrt_allows_is_taken_and_named(builder, plan, version, lowering):
    builder("os.rename('job.json', 'engine.plan'); print('[W] slow tactic')", version)
    result = rpnkit("build", exported(small_spec()), "-o", plan)
    assert result.status == 0 and f"the {lowering} lowering" in result.out and "Warning: slow tactic" in result.err
    job, sidecar = read_engine(plan)
    assert (sidecar.lowering, sidecar.tensorrt_version, sidecar.gpu) == (lowering, version, "L4")
    assert (json.loads(job)["has_plugins"], json.loads(job)["tf32"]) == (lowering == "fused", False)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('terminate called', flush=True); os.abort()", "crashed (signal 6, Aborted)"),
        ("open('engine.plan', 'w').write('half'); os.kill(os.getpid(), 9)", "perhaps out of memory"),
        ("print('[E] no tactic', flush=True); os._exit(1)", "[E] no tactic"),
        (f"print({PLUGIN_ERROR!r}); print('[E] no tactic\\n' * 9, flush=True); os._exit(1)", PLUGIN_ERROR),
        (f"print({PLUGIN_ERROR!r}); open('engine.plan', 'w').write('whole')", PLUGIN_ERROR),
        ("print('OSError: [Errno 28] No space left on device', flush=True); os._exit(1)", "set TMPDIR"),
        ("print('[W] Profile kMAX values are not self-consistent')", "one end of its shape range"),
    ],
)
def test_a_builder_that_fails_is_explained_and_the_old_engine_stays(builder, plan, code, message):
    builder(f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {code}")
    result = rpnkit("build", exported(small_spec()), "-o", plan, "--lowering", "plain")
    assert result.status == 2 and message in result.err and is_untouched(plan)


@needs_rtx
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_ends_its_builder_and_leaves_nothing(tmp_path, plan, number):
    os.mkfifo(started := tmp_path / "started")
    site = site_that_runs(tmp_path, f"open({str(started)!r}, 'w').write(str(os.getpid())); time.sleep(300)")
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "rpnkit", "build", exported(small_spec()), "-o", plan]
    environment = os.environ | {"PYTHONPATH": str(site), "TMPDIR": str(scratch)}
    listen = partial(signal.signal, number, signal.SIG_DFL)  # a run in the background inherits SIGINT as ignored
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, preexec_fn=listen) as process:
        builder_id = int(started.read_text())
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number and is_untouched(plan) and not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(builder_id, 0)


@needs_rtx
def test_a_killed_parent_takes_its_builder_and_their_files_with_it(tmp_path, plan):
    os.mkfifo(alive := tmp_path / "alive")
    # The builder holds the pipe open from the moment that it starts to parse, and then never finishes.
    hang = f"lambda *_, **__: [open({str(alive)!r}, 'w'), time.sleep(300)]"
    site = site_that_runs(tmp_path, f"from polygraphy.backend import trt; trt.network_from_onnx_path = {hang}")
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "rpnkit", "build", exported(small_spec()), "-o", plan]
    environment = os.environ | {"PYTHONPATH": str(site), "TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment) as process, alive.open() as pipe:
        process.kill()
        assert select.select([pipe], [], [], 60)[0], "the builder is still running"
    assert is_untouched(plan) and not list(scratch.iterdir())


@needs_rtx
@pytest.mark.parametrize("name", ["lowered.onnx", "engine.plan"])
def test_a_full_temporary_folder_is_named(tmp_path, plan, monkeypatch, name):
    (folder := tmp_path / "scratch").mkdir()
    (folder / name).symlink_to("/dev/full")
    monkeypatch.setattr(build_job.tempfile, "TemporaryDirectory", lambda prefix: nullcontext(str(folder)))
    with pytest.raises(build_job.TemporaryFolderError, match=r"No space left on device.*TMPDIR"):
        build.build_engine(exported(small_spec()), plan, lowering="plain", image_size="64x64")
    assert is_untouched(plan)


@pytest.mark.parametrize(("visible", "shown"), [(None, "1"), ("3,GPU-8f2a", "GPU-8f2a")])
def test_the_builder_sees_only_the_gpu_that_was_asked_for(builder, plan, monkeypatch, visible, shown):
    builder("open('engine.plan', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    result = rpnkit("build", exported(small_spec()), "-o", plan, "--lowering", "plain", "--device", "cuda:1")
    assert result.status == 0 and plan.read_text() == shown


def test_an_engine_is_tied_to_the_file_that_it_was_built_from(builder, plan, tmp_path):
    builder("os.rename('job.json', 'engine.plan')")
    model = shutil.copy(exported(small_spec()), tmp_path / "model.onnx")
    assert not is_built_from(plan, model)
    build.build_engine(model, plan, lowering="plain")
    assert is_built_from(plan, model)
    retrained = onnx.load(model)
    retrained.doc_string = "the same spec, and other content"
    onnx.save(retrained, model)
    assert not is_built_from(plan, model)


@needs_rtx
def test_a_layer_that_tensorrt_lacks_is_named(tmp_path, plan):
    model = onnx.load(exported(small_spec()))
    model.graph.node.append(onnx.helper.make_node("Det", ["deltas_0"], ["odd"], "my_layer"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("odd", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "odd.onnx")
    result = rpnkit("build", tmp_path / "odd.onnx", "-o", plan, "--lowering", "plain")
    assert result.status == 2 and "my_layer" in result.err and "Replace this layer" in result.err
    assert is_untouched(plan)


@needs_rtx
def test_a_lowering_that_this_tensorrt_cannot_build_names_one_that_it_can(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    result = rpnkit("build", exported(small_spec()), "-o", plan, "--lowering", "fused")
    assert result.status == 2 and "--lowering plain" in result.err and is_untouched(plan)


@needs_rtx
def test_two_builds_of_one_model_at_once_both_succeed_and_an_engine_needs_a_gpu(tmp_path):
    command = [sys.executable, "-m", "rpnkit", "build", exported(small_spec()), "--timing-cache", tmp_path / "cache"]
    plans = [tmp_path / "first.plan", tmp_path / "second.plan"]
    builds = [subprocess.Popen([*command, "--image-size", "64x64", "-o", plan]) for plan in plans]
    assert [process.wait() for process in builds] == [0, 0]
    assert read_engine(plans[0])[1].profile == read_engine(plans[1])[1].profile
    if not HAS_GPU:
        result = rpnkit("bench", plans[0])
        assert result.status == 2 and "no usable NVIDIA GPU" in result.err


def test_wrong_paths_and_files_are_named(tmp_path, plan):
    model = shutil.copy(exported(small_spec()), tmp_path / "model.onnx")
    (tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:5000])
    for arguments, message in (
        ([model], "nothing to write"),
        ([model, "--save-onnx", model], "would overwrite the input"),
        ([model, "-o", tmp_path / "model.bin"], "must end in one of .plan"),
        ([model, "-o", plan, "--save-onnx", f"{plan}.json"], "are one file"),
        ([model, "-o", model / "model.plan"], "not a folder"),
        ([model, "-o", plan, "--shape", "images:1x3x8x8"], "Unknown input 'images'"),
        ([model, "-o", plan, "--device", "cpu"], "built for a GPU"),
        ([plan, "-o", tmp_path / "new.plan"], "an engine already"),
        ([tmp_path / "cut.onnx", "-o", plan], "cut.onnx is truncated"),
        ([tmp_path / "absent.onnx", "-o", plan], "does not exist"),
        ([toy_detector(tmp_path / "flat.onnx"), "--save-onnx", plan], "without --inline"),
    ):
        result = rpnkit("build", *arguments)
        assert result.status == 2 and message in result.err, arguments
    assert is_untouched(plan)
