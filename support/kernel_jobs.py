"""Calls of `rpnkit.kernels` on seeded inputs, each of which can hold a result to the reference."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from rpnkit import kernels, reference
from rpnkit.reference.detections import class_scores
from rpnkit.reference.rows import real_rows
from rpnkit.spec import DetectionSpec, RoiAlignSpec
from support.cases import assert_same_proposals


@dataclass
class Job:
    name: str  # of the function, in `rpnkit.kernels` and in `rpnkit.reference`
    spec: object
    inputs: tuple
    upstream: tuple | None = None

    @property
    def function(self):
        return getattr(kernels, self.name)

    def inputs_on(self, device):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), self.inputs)

    def check(self, result):
        result = tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
        expected = self.upstream or getattr(reference, self.name)(self.spec, *self.inputs)
        if self.name == "propose":
            assert_same_proposals(result, expected)
        elif self.name == "select_detections":
            np.testing.assert_array_equal(result[2], expected[2], strict=True)
            assert_same_proposals(*((boxes, scores, counts) for boxes, scores, _, counts in (result, expected)))
        else:
            _, boxes, counts = self.inputs
            real = real_rows(counts, boxes.shape[1]).flatten()
            # Unit-variance features, and sample positions that differ in their last bit. Half a pixel shows as 0.5.
            np.testing.assert_allclose(result[real], expected, rtol=0, atol=2e-4, equal_nan=False, strict=True)
            assert not result[~real].any()


def proposing(case, dtype=None):
    """With `dtype`, the heads are rounded to it, so the framework's own result no longer applies."""
    if dtype is None:
        return Job("propose", case.spec, case.inputs, case.upstream)
    objectness, deltas = ([head.to(dtype) for head in heads] for heads in (case.objectness, case.deltas))
    return Job("propose", case.spec, (objectness, deltas, case.image_sizes))


def roi_align_spec(dialect, size):
    """As that framework sets it up."""
    adaptive = dialect in ("detectron2", "mmdetection")
    return RoiAlignSpec(
        dialect=dialect,
        features=range(4),
        strides=(4, 8, 16, 32),
        output_size=size,
        sampling_ratio=0 if adaptive else 2,
        aligned=adaptive,
        **({"canonical_size": 56, "canonical_level": 0} if dialect == "mmdetection" else {}),
    )


def pooling(dialect, size, counts, rows=12, channels=5, image=(600, 801), dtype=torch.float32, channels_last=False):
    spec, random = roi_align_spec(dialect, size), torch.Generator().manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shapes = [(len(counts), channels, -(-image[0] // stride), -(-image[1] // stride)) for stride in spec.strides]
    features = [torch.randn(shape, generator=random).to(dtype, memory_format=layout) for shape in shapes]
    boxes = _boxes(len(counts), rows, image, random)
    return Job("multi_level_roi_align", spec, (features, boxes, torch.tensor(counts, dtype=torch.int32)))


def selecting(counts, spread=3.0, rows=60, seed=0, dtype=torch.float32, **settings):
    """Clusters of proposals, with NaN in one row's deltas and another's logits. A `spread` of 0 ties every score."""
    spec, random = DetectionSpec(**{"dialect": "torchvision"} | settings), torch.Generator().manual_seed(seed)
    batch, groups = len(counts), 1 if spec.class_agnostic_boxes else spec.first_label + spec.num_classes
    proposals = _boxes(batch, rows // 10, (300, 400), random).repeat(1, 10, 1)
    proposals[..., 2:] += torch.rand(batch, rows, 2, generator=random)
    logits = (spread * torch.randn(batch, rows, spec.num_classes + 1, generator=random)).to(dtype)
    if spec.takes_probabilities:
        logits = logits.sigmoid()
    elif spread:
        _drop_near_ties(spec, logits)
    deltas = torch.randn(batch, rows, 4 * groups, generator=random)
    deltas[:, 5], logits[:, 7, 0] = torch.nan, torch.nan
    sizes = torch.tensor([[300 - 20 * (n % 4), 400] for n in range(batch)], dtype=torch.int32)
    counts = torch.tensor(counts, dtype=torch.int32)
    return Job("select_detections", spec, (proposals, counts, logits, deltas.to(dtype), sizes))


def _drop_near_ties(spec, logits):
    """A GPU's softmax differs from the CPU's in the last bits, which must not decide an order here."""
    for image in logits:
        scores, pairs = class_scores(spec, image).flatten().sort(descending=True)
        tied = (scores[:-1] - scores[1:] < 2e-6 * scores[1:])[: 4 * spec.max_detections].nonzero()
        image[pairs[tied] // spec.num_classes] = torch.nan


def _boxes(batch, rows, image, random):
    """From slivers to the whole image, with some on the border and some empty."""
    centres, sides = torch.rand(2, batch, rows, 2, generator=random)
    boxes = torch.cat([centres - sides**2, centres + sides**2], 2).clamp(0, 1) * torch.tensor(image[::-1] * 2)
    boxes[:, 4::9, 2] = boxes[:, 4::9, 0]
    return boxes
