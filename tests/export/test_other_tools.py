"""The files in other people's tools."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rpnkit import runtime
from support import seeded
from support.cases import SAMPLE, assert_same_proposals, hard_case, missing, read_case
from support.models import exported, exported_seeded, session

pytestmark = pytest.mark.slow


def in_openvino(path):
    sys.modules["openvino.tools.ovc"] = None  # the converter, which is not needed, reports its import to its vendor
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feeds: list(compiled(feeds).values())


def test_an_inlined_postprocessor_gives_the_same_boxes_in_openvino():
    sample, random = read_case(SAMPLE), torch.Generator().manual_seed(0)
    run = in_openvino(exported(sample.spec, inline=True))
    # OpenVINO orders ties in its own way, and logits stored as float16 have many. This noise is below their step.
    sample.objectness = [
        logits * (1 + 2e-4 * torch.rand(logits.shape, generator=random)) for logits in sample.objectness
    ]
    untied = ("plain", "saturated", "empty-then-full", "tiny", "crowded")
    for case in (sample, *(hard_case(sample.spec, kind) for kind in untied)):
        assert_same_proposals(run(case.feeds), case.expected)


def test_an_inlined_detector_gives_the_same_detections_in_openvino():
    path = exported_seeded(inline=True)
    run, ours = in_openvino(path), session(exported_seeded())
    for photo in seeded.photos(2):
        feeds = runtime.preprocess(runtime.read_spec(path), [photo])[0].inputs
        for actual, expected in zip(run(feeds), ours.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-3)  # the convolutions sum in another order


@pytest.mark.parametrize(
    ("command", "printed"), [(["inspect", "model"], "objectness_0"), (["run", "--onnxrt"], "PASSED")]
)
def test_polygraphy_reads_and_runs_the_file(command, printed):
    if not (polygraphy := Path(sys.executable).with_name("polygraphy")).exists():
        missing("needs Polygraphy, from the rtx extra")
    path = exported(read_case(SAMPLE).spec)
    arguments = [*command[:2], path] if command[0] == "inspect" else ["run", path, "--onnxrt"]
    assert printed in subprocess.run([polygraphy, *arguments], capture_output=True, text=True, check=True).stdout
