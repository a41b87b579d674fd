"""The TensorRT runner against the fakes in fake_gpu.py, and at the end against the real thing."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
from cuda.bindings import driver as real_driver

from rpnkit.errors import InputError, RequirementError
from rpnkit.plugins import build_engine
from rpnkit.runtime import load, read_spec
from rpnkit.runtime.backends import cuda, engine_memory, engine_runner
from rpnkit.runtime.formats.sidecar import sidecar_path
from support.cases import assert_same_proposals, hard_case, missing, small_spec
from support.models import exported
from tests.conftest import HAS_GPU
from tests.runtime.backends import fake_gpu
from tests.runtime.specs import detector_spec, end_to_end_toy, toy_detector

SPEC = small_spec()


@pytest.fixture
def driver(monkeypatch):
    fake = fake_gpu.Driver()
    monkeypatch.setattr(cuda, "_driver", lambda: fake)
    return fake


@pytest.fixture
def engine(driver, tmp_path, monkeypatch):
    """Writes an engine, installs a TensorRT that runs it, and returns its path."""
    if not find_spec("tensorrt_rtx"):
        missing("needs tensorrt-rtx")
    real = import_module("tensorrt_rtx")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def make(model=None, lowering="fused", toolkit="tensorrt", image_size=None, **behaviour):
        plan = tmp_path / "model.plan"
        sidecar = fake_gpu.write_engine(model or exported(SPEC), plan, lowering, toolkit, image_size=image_size)
        monkeypatch.setitem(sys.modules, toolkit, fake_gpu.tensorrt_like(real, driver, sidecar.profile, **behaviour))
        return plan

    make.real = real
    return make


def check(model, case):
    outputs = model.infer(case.feeds)
    assert_same_proposals([outputs[name] for name in ("boxes", "scores", "counts")], case.expected)
    return outputs


@pytest.mark.parametrize(
    ("lowering", "toolkit"), [("fused", "tensorrt"), ("merge", "tensorrt"), ("plain", "tensorrt_rtx")]
)
def test_each_call_gets_its_own_answer_and_only_fused_is_captured(engine, driver, lowering, toolkit):
    with load(engine(lowering=lowering, toolkit=toolkit)) as model:
        assert (model.backend, model.device, model.lowering, model.max_batch) == ("tensorrt", "cuda:0", lowering, 4)
        blocks = set(driver.blocks)
        first = check(model, hard_case(SPEC, "plain"))
        kept = {name: array.copy() for name, array in first.items()}
        for seed, kind in enumerate(["empty-then-full", "plain", "tiny", "ties"], 1):
            check(model, hard_case(SPEC, kind, seed))
        check(model, hard_case(SPEC, "plain", batch=4))
        np.testing.assert_equal(first, kept)
        assert set(driver.blocks) == blocks
        assert len(driver.graphs) == ("cuGraphLaunch" in driver.calls) == (lowering == "fused")
    np.testing.assert_equal(first, kept)
    assert not any((driver.blocks, driver.pinned, driver.queues, driver.graphs, driver.retained, driver.current))


def test_ordinary_photos_never_lose_their_context(engine, tmp_path):
    spec = detector_spec(min_size=100, max_size=166, size_divisible=4)  # 800, 1333 and 32, at an eighth of the size
    photos = [np.zeros(size, np.uint8) for long in range(200, 401, 2) for size in ((200, long, 3), (long, 200, 3))]
    with load(engine(toy_detector(tmp_path / "toy.onnx", spec))) as model:
        feeds = [batch.inputs for batch in model.preprocess(photos, 1)]
        feeds = list({inputs["images"].shape: inputs for inputs in feeds}.values())
        assert len(feeds) >= 41
        counts = []
        for _ in range(2):
            for inputs in feeds:
                for batch in range(1, 5):
                    model.infer({name: array.repeat(batch, 0) for name, array in inputs.items()})
            counts.append((sys.modules["tensorrt"].engine._contexts_made, sys.modules["tensorrt"].engine._shapes_set))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("lowering", "room", "contexts"), [("fused", 99, 5), ("fused", 3, 3), ("plain", 99, 1)])
def test_past_the_limit_or_the_gpus_memory_contexts_are_given_new_shapes(
    engine, driver, monkeypatch, lowering, room, contexts
):
    monkeypatch.setattr(engine_runner, "MAX_CONTEXTS", 5)
    with load(engine(lowering=lowering)) as model:
        sys.modules["tensorrt"].engine._room_for_contexts = room
        for width in [*range(32, 32 * 9, 32), 32]:
            for seed in range(2):
                check(model, hard_case(SPEC, "plain", seed, (32, width), batch=1))
        assert sys.modules["tensorrt"].engine._contexts_made == contexts
        assert len(driver.graphs) == (contexts if lowering == "fused" else 0)


def test_inputs_larger_than_the_pinned_memory_arrive_whole(engine, driver, monkeypatch):
    monkeypatch.setattr(engine_memory, "PIECE_BYTES", 1000)
    monkeypatch.setattr(engine_memory, "PINNED_BYTES", 2500)
    with load(engine()) as model:
        assert 2500 in map(len, driver.pinned.values())
        check(model, hard_case(SPEC, "plain", batch=3))


def test_one_calls_inputs_are_copied_while_the_call_before_it_runs(engine, monkeypatch):
    running, copied = threading.Event(), threading.Semaphore(0)
    compute, fill = fake_gpu.IExecutionContext._compute, engine_memory.Staging.fill

    def compute_once_both_are_copied(*arguments):
        if not running.is_set():
            running.set()
            assert copied.acquire(timeout=60) and copied.acquire(timeout=60)
        compute(*arguments)

    monkeypatch.setattr(fake_gpu.IExecutionContext, "_compute", compute_once_both_are_copied)
    monkeypatch.setattr(engine_memory.Staging, "fill", lambda *arguments: (fill(*arguments), copied.release()))
    with load(engine()) as model, ThreadPoolExecutor(1) as pool:
        first = pool.submit(check, model, hard_case(SPEC, "plain", 1))
        assert running.wait(60)
        check(model, hard_case(SPEC, "plain", 2))
        first.result()


def test_tensorrt_rtx_compiles_each_kernel_only_on_the_first_load(engine, tmp_path):
    def compiled():
        with load(engine(lowering="plain", toolkit="tensorrt_rtx")) as model:
            assert b"generic" in stored.read_bytes()  # before the model is closed, which a server's never is
            check(model, hard_case(SPEC, "plain"))
        return len(sys.modules["tensorrt_rtx"].engine._compiled)

    stored = tmp_path / f"cache/rpnkit/TensorRT-RTX-{fake_gpu.VERSION}-Fake-GPU.kernels"
    assert [compiled(), compiled()] == [2, 0]
    stored.write_bytes(b"damaged")
    assert [compiled(), compiled()] == [2, 0]


def test_an_engine_runs_where_its_kernels_cannot_be_saved(engine, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    with (
        pytest.warns(UserWarning, match="kernels were not saved"),
        load(engine(lowering="plain", toolkit="tensorrt_rtx")) as model,
    ):
        check(model, hard_case(SPEC, "plain"))


def test_arrays_on_the_second_gpu_are_borrowed_while_it_is_current(engine, driver):
    driver.gpus, case = 2, hard_case(SPEC, "plain")
    with load(engine(), "cuda:1") as model:
        outputs = model.infer({name: fake_gpu.OnGpu(array, 1, driver) for name, array in case.feeds.items()})
        assert not driver.current
    assert_same_proposals(outputs.values(), case.expected)
    assert set(driver.gpu_of_stream.values()) == {1} and not driver.retained


def test_eight_threads_get_their_own_answers(engine):
    cases = [hard_case(SPEC, "plain", seed, (64, 64 + 32 * (seed % 3))) for seed in range(48)]
    with load(engine()) as model, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda case: check(model, case), cases))


def test_a_failed_capture_is_reported_and_the_engine_still_runs(engine):
    with load(engine(capturable=False)) as model, pytest.warns(UserWarning, match="CUDA graph"):
        for seed in range(3):
            check(model, hard_case(SPEC, "plain", seed))


def test_copies_are_timed_apart_from_the_model(engine):
    with load(engine()) as model:
        model.infer(hard_case(SPEC, "plain").feeds, timings := {})
    assert timings["copies"] > 0 and timings["model"] > 0


def test_arrays_on_the_gpu_are_read_through_dlpack_on_our_stream_and_then_released(engine, driver):
    case = hard_case(SPEC, "plain")
    feeds = {name: fake_gpu.OnGpu(array) for name, array in case.feeds.items()}
    references = sys.getrefcount(feeds["deltas_0"].array)
    with load(engine()) as model:
        assert_same_proposals(model.infer(feeds).values(), case.expected)
        model_stream = max(driver.queues)  # the second, which copies the inputs and is never captured
    assert {array.stream for array in feeds.values()} == {model_stream}
    assert "cuMemcpyHtoDAsync" not in driver.calls
    afterwards = sys.getrefcount(feeds["deltas_0"].array)
    assert afterwards == references


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda array: fake_gpu.OnGpu(array, gpu=1), "is on cuda:1"),
        (lambda array: fake_gpu.OnGpu(array.astype(np.float16)), "is float16, but must be float32"),
        (lambda array: fake_gpu.OnGpu(np.asfortranarray(array)), "not contiguous"),
    ],
)
def test_an_unusable_array_on_the_gpu_is_named(engine, spoil, message):
    feeds = hard_case(SPEC, "plain").feeds
    with load(engine()) as model, pytest.raises(InputError, match=f"deltas_1 .*{message}"):
        model.infer(feeds | {"deltas_1": spoil(feeds["deltas_1"])})


@pytest.mark.parametrize(
    ("options", "message"), [({"batch": 5}, "--max-batch 5"), ({"size": (64, 1408)}, "--shape objectness_0:2x3x8x176")]
)
def test_an_input_outside_the_profile_is_refused_and_the_engine_goes_on(engine, options, message):
    with load(engine()) as model:
        with pytest.raises(InputError, match=f"outside this engine's profile of 1x3x4x4 to 4x3x168x168.*{message}"):
            model.infer(hard_case(SPEC, "plain", **options).feeds)
        check(model, hard_case(SPEC, "plain"))


def test_photos_are_batched_within_the_profile(engine, tmp_path):
    toy = toy_detector(tmp_path / "toy.onnx")
    photos = [
        np.full((*size, 3), 130 + 9 * n, np.uint8) for n, size in enumerate([(40, 60)] * 6 + [(900, 9), (9, 900)])
    ]
    with load(engine(toy)) as model, load(toy) as expected:
        for found, wanted in zip(model.detect(photos), expected.detect(photos), strict=True):
            np.testing.assert_array_equal(found.boxes, wanted.boxes)
            np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-5)  # the toy's sum, in another order
        with pytest.raises(InputError, match="--max-batch 8"):
            model.detect(photos, batch_size=8)


def test_an_end_to_end_engine_takes_photos_of_its_size_as_bytes(engine, tmp_path):
    toy = end_to_end_toy(tmp_path / "toy.onnx")
    photos = [np.full((41, 67, 3), 130 + 9 * n, np.uint8) for n in range(6)]
    with load(engine(toy, image_size="41x67")) as model, load(toy) as expected:
        assert model.max_batch == 4
        for found, wanted in zip(model.detect(photos), expected.detect(photos, 4), strict=True):
            np.testing.assert_equal((found.boxes, found.scores), (wanted.boxes, wanted.scores))
        with pytest.raises(InputError, match="--image-size 40x60"):
            model.detect([np.zeros((40, 60, 3), np.uint8)])


def edit_sidecar(plan, **changes):
    sidecar_path(plan).write_text(json.dumps(json.loads(sidecar_path(plan).read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda plan: plan.write_bytes(plan.read_bytes()[:1000]), "model.plan has 1,000 bytes.*truncated"),
        (lambda plan: plan.write_bytes(plan.read_bytes()[::-1]), "does not have the hash"),
        (lambda plan: sidecar_path(plan).unlink(), "model.plan.json is missing"),
        (lambda plan: sidecar_path(plan).write_text('{"model'), "not valid JSON"),
        (lambda plan: edit_sidecar(plan, format_version=3), "Upgrade rpnkit"),
        (lambda plan: edit_sidecar(plan, profile={}), "does not fit"),
        (lambda plan: edit_sidecar(plan, tensorrt_version="10.3.0"), "built with TensorRT 10.3.0, but 10.9.0.34 is"),
    ],
)
def test_an_engine_that_cannot_be_trusted_is_refused_before_the_gpu_is_touched(engine, driver, spoil, message):
    spoil(plan := engine())
    with pytest.raises((InputError, RequirementError), match=message):
        load(plan)
    assert not driver.calls


def test_a_sidecar_saved_by_a_windows_editor_is_read(engine):
    plan = engine()
    text = json.dumps(json.loads(sidecar_path(plan).read_text()), indent=2)
    sidecar_path(plan).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_spec(plan).proposals == SPEC


def test_a_failed_load_says_why_and_frees_everything(engine, driver):
    with pytest.raises(RequirementError, match="on this Fake GPU; it was built for Other GPU"):
        load(engine(loads=False))
    with pytest.raises(RequirementError, match="no usable NVIDIA GPU at cuda:1"):
        load(engine(), "cuda:1")
    with pytest.raises(InputError, match="runs only on a GPU"):
        load(engine(), "cpu")
    driver.free_bytes = 2_000_000
    with pytest.raises(RequirementError, match=r"OUT_OF_MEMORY.*--max-batch"):
        load(engine())
    assert not any((driver.blocks, driver.pinned, driver.queues, driver.retained))


def test_a_driver_too_old_for_the_installed_tensorrt_is_refused_before_tensorrt_starts(engine, driver):
    driver.version = 12080  # the installed wheel is for CUDA 13
    with pytest.raises(RequirementError, match=r"CUDA 13, but the driver runs only CUDA 12\.8.*tensorrt-rtx-cu12"):
        load(engine(lowering="plain", toolkit="tensorrt_rtx"))
    assert not hasattr(sys.modules["tensorrt_rtx"], "engine") and not driver.retained


def test_the_real_libraries_have_what_the_fakes_offer(engine, driver):
    for fake in (fake_gpu.ICudaEngine, fake_gpu.IExecutionContext, fake_gpu.IRuntimeConfig, fake_gpu.IRuntimeCache):
        assert not {name for name in vars(fake) if name[0] != "_"} - set(dir(getattr(engine.real, fake.__name__)))
    feeds = hard_case(SPEC, "plain").feeds
    with load(engine()) as model:
        model.infer(feeds)
        model.infer({name: fake_gpu.OnGpu(array) for name, array in feeds.items()})
    assert set(driver.calls) == {name[3:] for name in vars(fake_gpu.Driver) if name.startswith("do_")}
    # cuda-bindings converts every argument, and only then looks for a driver, which must not get made-up addresses.
    for name, arguments in {} if HAS_GPU else driver.calls.items():
        with pytest.raises(RuntimeError, match=r"(?i)driver|libcuda"):
            getattr(real_driver, name)(*arguments)


@pytest.mark.tensorrt
@pytest.mark.parametrize("lowering", ["fused", "merge", "plain"])
def test_a_real_engine_gives_the_reference_results(lowering, tmp_path):
    build_engine(exported(SPEC), tmp_path / "model.plan", lowering=lowering)
    with load(tmp_path / "model.plan") as model:
        for seed in range(6):
            case = hard_case(SPEC, "plain", seed, (96, 128 + 32 * (seed % 2)))
            check(model, case)
        heads = [tensor.cuda() for tensor in [*case.objectness, *case.deltas, case.image_sizes]]
        outputs = model.infer(dict(zip(case.feeds, heads, strict=True)))
        assert_same_proposals([outputs[name] for name in model.spec.output_names], case.expected)
