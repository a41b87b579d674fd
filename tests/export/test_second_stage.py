"""Each body of the second stage, traced alone and held to the reference under the CUDA provider's operators."""

import numpy as np
import pytest
import torch

from rpnkit import reference
from rpnkit.export.detections import SelectDetections
from rpnkit.export.gpu_pooling import OperatorRoiAlign, SampledRoiAlign
from rpnkit.export.pooling import MultiLevelRoiAlign
from rpnkit.export.tracing import trace
from rpnkit.reference.rows import real_rows
from rpnkit.spec import DetectionSpec, RoiAlignSpec
from support.cuda_provider import emulated_session

slow = pytest.mark.slow


def runner(body, example):
    """`body` in ONNX Runtime, with a dynamic batch and dynamic grids."""
    model = trace(body, [(t, (0, 2, 3) if t.ndim == 4 else (0,)) for t in example])
    names, loaded = [value.name for value in model.graph.inputs], emulated_session(model, ties=False)
    return lambda inputs: loaded.run(None, {name: t.numpy() for name, t in zip(names, inputs, strict=True)})


def random_boxes(batch, rows, height, width):
    """From slivers to the whole image, with some empty and some on the border."""
    centres, sides = torch.rand(batch, rows, 2), torch.rand(batch, rows, 2) ** 3
    boxes = torch.cat([centres - sides, centres + sides], 2).clamp(0, 1) * torch.tensor([width, height] * 2)
    boxes[:, ::9, 2] = boxes[:, ::9, 0]
    return boxes


def pooling_inputs(counts, height, width):
    features = [torch.randn(len(counts), 6, -(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    return [*features, random_boxes(len(counts), 50, height, width), torch.tensor(counts, dtype=torch.int32)]


@pytest.mark.parametrize("body", [MultiLevelRoiAlign, OperatorRoiAlign, pytest.param(SampledRoiAlign, marks=slow)])
@pytest.mark.parametrize(
    ("dialect", "sampling", "aligned"), [("torchvision", 2, False), pytest.param("detectron2", 0, True, marks=slow)]
)
def test_pooling_is_torchvisions_roi_align(body, dialect, sampling, aligned):
    torch.manual_seed(0)
    spec = RoiAlignSpec(
        dialect=dialect,
        features=range(4),
        strides=[4, 8, 16, 32],
        output_size=7,
        sampling_ratio=sampling,
        aligned=aligned,
    )
    run = runner(body(spec), pooling_inputs([50, 50], 200, 300))
    for counts, height, width in [([50, 0, 17], 600, 801), ([1], 31, 17), ([50], 64, 2000), ([0, 0], 99, 99)]:
        *features, boxes, counts = inputs = pooling_inputs(counts, height, width)
        expected, (pooled,) = reference.multi_level_roi_align(spec, features, boxes, counts), run(inputs)
        if body is SampledRoiAlign:
            pooled = pooled[real_rows(counts, 50).flatten()]
        assert len(pooled) == len(expected) or (len(pooled), len(expected)) == (1, 0)
        # Unit-variance features, and sample positions that differ in their last bit. Half a pixel would show as 0.5.
        np.testing.assert_allclose(pooled[: len(expected)], expected, atol=2e-4)


def detection_inputs(spec, counts, spread):
    """With 80 classes, 240 proposals make more pairs than a GPU ranks at once."""
    batch, groups = len(counts), 1 if spec.class_agnostic_boxes else spec.num_classes + spec.first_label
    proposals = random_boxes(batch, 12, 300, 400).repeat(1, 20, 1)
    proposals += torch.rand(batch, 240, 4).sort().values  # sorted, since the first stage never inverts a box
    logits, deltas = spread * torch.randn(batch, 240, spec.num_classes + 1), torch.randn(batch, 240, 4 * groups)
    deltas[:, 5], logits[:, 7, 0] = torch.nan, torch.nan
    sizes = torch.tensor([[300 - 20 * n, 400] for n in range(batch)], dtype=torch.int32)
    return [proposals, torch.tensor(counts, dtype=torch.int32), logits, deltas, sizes]


@pytest.mark.parametrize("method", ["cpu", pytest.param("cuda", marks=slow), pytest.param("plain", marks=slow)])
@pytest.mark.parametrize(
    "settings",
    [
        {"dialect": "torchvision", "num_classes": 80},
        pytest.param({"dialect": "detectron2", "num_classes": 1, "class_agnostic_boxes": True}, marks=slow),
        pytest.param(
            {"dialect": "detectron2", "num_classes": 1203, "score_thresh": 1e-4, "max_detections": 1500}, marks=slow
        ),
    ],
    ids=lambda settings: f"{settings['num_classes']}-classes",
)
def test_detections_are_exact_for_any_number_of_classes(settings, method):
    torch.manual_seed(0)
    spec = DetectionSpec(**settings)
    run = runner(SelectDetections(spec, method), detection_inputs(spec, [240, 240], 1))
    for counts, spread in [([240, 0, 33], 3), ([0], 3), ([1], 3), ([240], 0)]:  # a spread of 0 ties every score
        inputs = detection_inputs(spec, counts, spread)
        (boxes, scores, labels, found), expected = run(inputs), reference.select_detections(spec, *inputs)
        np.testing.assert_array_equal(found, expected[3])
        np.testing.assert_array_equal(labels, expected[2])
        np.testing.assert_allclose(boxes, expected[0], atol=1e-3)
        np.testing.assert_allclose(scores, expected[1], atol=1e-6)
