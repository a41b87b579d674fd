"""The inputs of the classic layers, from a case."""

import json

import torch
from safetensors import safe_open

from rpnkit.reference import BoxList, RPNPostProcessor
from rpnkit.reference.proposals import grid_anchors
from rpnkit.spec import ProposalSpec, head_names
from support.cases import Case


def placed_anchors(case, level):
    """[H * W * A, 4], as the framework's anchor generator gives them."""
    logits, stride = case.objectness[level][0], case.spec.strides[level]
    return grid_anchors(case.spec, level, logits.shape[2], (stride, stride), "cpu")(torch.arange(logits.numel()))


def anchor_lists(case, boxlist=BoxList):
    levels = [placed_anchors(case, level) for level in range(case.spec.levels)]
    return [[boxlist(anchors, (w, h), "xyxy") for anchors in levels] for h, w in case.image_sizes.tolist()]


def postprocessor(spec, kind=RPNPostProcessor, **options):
    settings = (spec.pre_nms_top_n, spec.post_nms_top_n, spec.nms_thresh, spec.min_size)
    return kind(*settings, fpn_post_nms_top_n=spec.fpn_post_nms_top_n, **options).eval()


def read_training_file(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["spec"]), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def training_case(fields, tensors):
    spec = ProposalSpec.from_dict({key: value for key, value in fields.items() if key in ProposalSpec.model_fields})
    heads = [tensors[name].float() for name in head_names(spec.levels)]
    upstream = tuple(tensors[name] for name in ("boxes", "scores", "counts"))
    return Case(spec, heads[: spec.levels], heads[spec.levels :], tensors["image_sizes"], upstream)
