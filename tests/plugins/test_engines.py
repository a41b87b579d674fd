"""Engines of each lowering, built and run by TensorRT on a GPU."""

import pytest

from rpnkit import runtime
from rpnkit.plugins import build_engine
from rpnkit.plugins.lowerings import LOWERINGS, refusal
from rpnkit.spec import ModelSpec
from support.cases import BUNDLED, HARD_KINDS, assert_same_proposals, hard_case, read_case, shared, small_spec
from support.models import exported, exported_detector
from tests.cli.running import rpnkit_process

pytestmark = [pytest.mark.tensorrt, pytest.mark.slow]


def check(cases, lowering, folder):
    path, plan = exported(cases[0].spec), folder / "model.plan"
    shapes = [f"{name}:{list(values.shape)}" for case in cases for name, values in case.feeds.items()]
    build_engine(path, plan, lowering=lowering, shapes=shapes)
    with runtime.load(plan) as model:
        for case in 3 * cases:  # the later runs replay a CUDA graph
            outputs = model.infer(case.feeds)
            assert_same_proposals([outputs[name] for name in model.spec.output_names], case.expected)


@pytest.mark.parametrize(
    ("path", "lowering"),
    [
        pytest.param(path, lowering, id=f"{path.stem}-{lowering}")
        for path in BUNDLED
        for lowering in LOWERINGS
        if not refusal(ModelSpec.of_postprocessor(read_case(path).spec), lowering)
    ],
)
def test_each_dialect_gives_its_frameworks_boxes(path, lowering, tmp_path):
    check([read_case(path)], lowering, tmp_path)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_hard_inputs_give_the_references_boxes_as_shapes_change(lowering, tmp_path):
    tied = ("ties", "all-equal", "non-finite")  # TensorRT's own TopK has no tie order
    kinds = [kind for kind in HARD_KINDS if lowering == "fused" or kind not in tied]
    cases = [hard_case(small_spec(), kind, n, (64 + 32 * n, 128), 1 + n % 3) for n, kind in enumerate(kinds)]
    check(cases, lowering, tmp_path)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_whole_detector_passes_verify(precision, lowering, tmp_path):
    build_engine(exported_detector(precision=precision), plan := tmp_path / "model.plan", lowering=lowering)
    source = f"{shared('detector/small_detector.py')}:mask_rcnn"
    result = rpnkit_process("verify", plan, "--reference", source, "--data", shared("coco/images"))
    assert result.status == 0, result.out + result.err
