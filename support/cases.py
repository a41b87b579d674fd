"""Inputs and expected outputs that the tests of every backend share."""

import importlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from rpnkit import reference
from rpnkit.spec import ProposalSpec, head_names

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("RPNKIT_TEST_DATA", ROOT.parent / "shared"))
BUNDLED = sorted((ROOT / "tests/data").glob("*--*.safetensors"))  # the smallest upstream case of each dialect
SAMPLE = ROOT / "rpnkit/data/sample.safetensors"


def missing(reason):
    """Skip the test, except in CI, where nothing may be missing."""
    (pytest.fail if os.environ.get("RPNKIT_NO_SKIPS") else pytest.skip)(reason)


def shared(name):
    """A path in the large test data. A plain clone lacks that, but for the files that tests/data repeats."""
    if (ROOT / "tests/data" / name).is_file():
        return ROOT / "tests/data" / name
    if not (SHARED / name).exists():
        missing(f"needs the large test data ({name}); set RPNKIT_TEST_DATA to its folder")
    return SHARED / name


def slow(*values):
    """These parameters of a test, left out of the quick ones."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def golden_names():
    """Every upstream inference case that this machine has."""
    names = {path.name for folder in (ROOT / "tests/data", SHARED) for path in folder.glob("golden/*.safetensors")}
    return sorted(name for name in names if "--train" not in name and "--targets" not in name)


def small_detector():
    """The module of the small trained torchvision detector."""
    if (folder := str(shared("detector"))) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module("small_detector")


@dataclass
class Case:
    spec: ProposalSpec
    objectness: list[torch.Tensor]
    deltas: list[torch.Tensor]
    image_sizes: torch.Tensor
    upstream: tuple | None = None

    @property
    def inputs(self):
        return self.objectness, self.deltas, self.image_sizes

    @property
    def feeds(self):
        tensors = [*self.objectness, *self.deltas, self.image_sizes]
        return {n: t.numpy() for n, t in zip([*head_names(self.spec.levels), "image_sizes"], tensors, strict=True)}

    @property
    def expected(self):
        """What the framework's own code returned, or else what the reference does."""
        return self.upstream or reference.propose(self.spec, *self.inputs)


def read_case(path):
    with safe_open(path, "pt") as file:
        spec = ProposalSpec.from_dict(json.loads(file.metadata()["spec"]))
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    heads = [tensors[name].float() for name in head_names(spec.levels)]
    upstream = tuple(tensors[name] for name in ("boxes", "scores", "counts")) if "boxes" in tensors else None
    return Case(spec, heads[: spec.levels], heads[spec.levels :], tensors["image_sizes"], upstream)


def small_spec(dialect="torchvision", **changes):
    """Three levels (one for the single-level frameworks) and small counts, so that every cap bites."""
    levels = 1 if "faster-rcnn" in dialect else 3
    return ProposalSpec.from_dict(
        {
            "dialect": dialect,
            "strides": [8, 16, 32][:levels],
            "anchor_sizes": [[32], [64], [128]][:levels],
            "aspect_ratios": [0.5, 1, 2],
            "pre_nms_top_n": 60,
            "post_nms_top_n": 40,
            "fpn_post_nms_top_n": 40,
            "nms_thresh": 0.6,
            "min_size": 0 if dialect.startswith("tf-") else 4,
        }
        | changes
    )


HARD_KINDS = ("plain", "ties", "all-equal", "saturated", "non-finite", "empty-then-full", "tiny", "crowded")


def hard_case(spec, kind, seed=0, size=(96, 128), batch=2):
    """Seeded head outputs with mixed image sizes; `kind` is one of HARD_KINDS."""
    random = torch.Generator().manual_seed(seed)
    height, width = (32, 32) if kind == "tiny" else size
    objectness, deltas = [], []
    for stride, anchors in zip(spec.strides, spec.anchors_per_cell, strict=True):
        grid = (-(-height // stride), -(-width // stride))
        logits = 2 * torch.randn(batch, anchors, *grid, generator=random)
        moves = 0.3 * torch.randn(batch, 4 * anchors, *grid, generator=random)
        if kind == "ties":
            logits = logits.round()  # this makes -0.0 too
        elif kind == "all-equal":
            logits = torch.full_like(logits, -1.5)
        elif kind == "saturated":
            logits = logits * 30 + 40
        elif kind == "non-finite":
            for values, share in ((logits, 0.04), (moves, 0.01)):
                for odd in (torch.nan, -torch.nan, torch.inf, -torch.inf):
                    values[torch.rand(values.shape, generator=random) < share] = odd
        elif kind == "empty-then-full":
            logits[0] = torch.nan
        elif kind == "crowded":
            moves.unflatten(1, (anchors, 4))[:, :, 2:] += 1.2
        objectness.append(logits)
        deltas.append(moves)
    sizes = [[height - (13 * n) % 20, width - (7 * n + 3) % 20] for n in range(batch)]
    return Case(spec, objectness, deltas, torch.tensor(sizes, dtype=torch.int32))


def any_size_case(spec, kind, seed, size, batch):
    """`hard_case`, for a `size` that need not be a multiple of 32. Where the anchors follow the padded size, the first
    image fills it, since heads that leave it in doubt are refused."""
    case = hard_case(spec, kind, seed, size, batch)
    if spec.rules.strides_from_grid:
        case.image_sizes[0] = spec.strides[0] * torch.tensor(case.objectness[0].shape[2:])
    return case


def assert_same_proposals(actual, expected):
    """The contract: the same counts and order, coordinates within 1e-3 px, zero padding."""
    (boxes, scores, counts), wanted = ([np.asarray(t) for t in outputs] for outputs in (actual, expected))
    assert (boxes.dtype, scores.dtype, counts.dtype) == (np.float32, np.float32, np.int32)
    np.testing.assert_array_equal(counts, wanted[2])
    np.testing.assert_allclose(boxes, wanted[0], rtol=0, atol=1e-3, equal_nan=False)
    np.testing.assert_allclose(
        scores, wanted[1], rtol=0, atol=1e-6, equal_nan=False
    )  # sigmoids differ in the last bits
    padding = np.arange(boxes.shape[1]) >= counts[:, None]
    assert not boxes[padding].any() and not scores[padding].any()
