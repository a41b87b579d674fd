"""Real inputs: photos, and what the small trained detector's RPN head makes of them."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

from rpnkit.spec import ProposalSpec
from support.cases import SAMPLE, Case, read_case, shared, small_detector

Size = tuple[int, int]
BASE_SIZE = (800, 1344)


def base_spec() -> ProposalSpec:
    """torchvision's defaults: five levels and K = 1000."""
    return read_case(SAMPLE).spec


@cache
def photo(number: int, size: Size | None = None) -> np.ndarray:
    """The test photos in turn, then mirrored; a negative number is a blank frame."""
    paths = sorted(shared("coco/images").iterdir())
    image = Image.open(paths[number % len(paths)]).convert("RGB")
    pixels = np.array(image.resize(size[::-1]) if size else image)
    if number < 0:
        return np.zeros_like(pixels)
    return pixels[:, ::-1].copy() if number // len(paths) % 2 else pixels


def as_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


@cache
def _heads(number: int, size: Size) -> list[Tensor]:
    model = small_detector().faster_rcnn()
    images = model.transform.normalize(as_tensor(photo(number, size)))[None]
    objectness, deltas = model.rpn.head(list(model.backbone(images).values()))
    return [*objectness, *deltas]


def head_cases(size: Size = BASE_SIZE, batch: int = 1, count: int = 4, first: int = 0) -> list[Case]:
    """`count` batches of different photos."""
    cases, spec = [], base_spec()
    for start in range(first, first + count * batch, batch):
        heads = [torch.cat(level) for level in zip(*(_heads(start + n, size) for n in range(batch)), strict=True)]
        cases.append(Case(spec, heads[: spec.levels], heads[spec.levels :], torch.tensor([size] * batch).int()))
    return cases


def bundled_sample() -> Case:
    """At its padded size, like every other case: the peers take the image's size for that."""
    case = read_case(SAMPLE)
    return replace(case, image_sizes=case.spec.strides[0] * torch.tensor([case.objectness[0].shape[2:]]).int())


def one_level(case: Case, dialect: str = "torchvision") -> Case:
    """The stride-8 level alone, which has about as many anchors as a classic single feature map: 6000 to 300."""
    counts = {"pre_nms_top_n": 6000, "post_nms_top_n": 300, "fpn_post_nms_top_n": 300}
    if dialect == "tf-faster-rcnn-top":
        counts = dict.fromkeys(counts, 5000)
    spec = case.spec.replace(
        dialect=dialect, strides=[8], anchor_sizes=[[64]], aspect_ratios=[0.5, 1, 2], min_size=0, **counts
    )
    return Case(spec, case.objectness[1:2], case.deltas[1:2], case.image_sizes)


def with_spec(case: Case, **changes: Any) -> Case:
    return replace(case, spec=case.spec.replace(**changes))


def with_k(case: Case, k: int) -> Case:
    return with_spec(case, pre_nms_top_n=k, post_nms_top_n=k, fpn_post_nms_top_n=k)


def crowded(case: Case) -> Case:
    """Every box three times as wide and high, so that most are suppressed."""
    growth = torch.tensor([0, 0, 1.1, 1.1]).repeat(3)[:, None, None]
    return replace(case, deltas=[deltas + growth for deltas in case.deltas])


def all_tied(case: Case) -> Case:
    return replace(case, objectness=[torch.zeros_like(logits) for logits in case.objectness])


def detector_with_classes(classes: int) -> nn.Module:
    """The small Faster R-CNN, whose further classes are noisy and less confident copies of its four."""
    model = small_detector().faster_rcnn()
    trained = model.roi_heads.box_predictor
    wide = model.roi_heads.box_predictor = FastRCNNPredictor(trained.cls_score.in_features, classes + 1).eval()
    origin = torch.cat([torch.zeros(1, dtype=torch.int64), 1 + torch.arange(classes) % 4])
    random = torch.Generator().manual_seed(0)
    for name, rows in (("cls_score", origin), ("bbox_pred", (4 * origin[:, None] + torch.arange(4)).flatten())):
        getattr(wide, name).load_state_dict({k: v[rows] for k, v in getattr(trained, name).state_dict().items()})
    copies = wide.cls_score.weight[5:]
    copies += copies.abs().mean() * torch.randn(copies.shape, generator=random)
    wide.cls_score.bias[5:] -= torch.arange(5.0, max(classes + 1, 5)).log()
    return model
