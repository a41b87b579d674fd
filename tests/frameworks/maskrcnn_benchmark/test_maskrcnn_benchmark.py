import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from support.cases import shared, slow
from support.comparing import Found, assert_match, found, from_runtime
from tests.cli.running import rpnkit as run
from tests.frameworks.maskrcnn_benchmark.variants import DATA, PHOTOS, VARIANTS, weights, write_config

EXACT = {"least": 1, "pixels": 0.05, "score": 1e-4}


def write_files(name, folder):
    """The config, and a checkpoint as the trainer saves one after distributed training."""
    with np.load(DATA / f"{name}.npz") as stored:
        tensors = weights(name, json.loads(stored["shapes"].tobytes()))
        tensors |= {key: torch.from_numpy(stored[key]) for key in stored if "cell_anchors" in key}
    state = {
        "model": {f"module.{key}": tensor for key, tensor in tensors.items()},
        "optimizer": {"state": {7: {"momentum_buffer": torch.zeros(3)}}, "param_groups": [{"lr": 0.02}]},
        "scheduler": {"milestones": (60000, 80000), "last_epoch": 90000},
        "iteration": 90000,
    }
    torch.save(state, folder / "model_final.pth", _use_new_zipfile_serialization=False)
    return write_config(VARIANTS[name], folder / "config.yaml"), folder / "model_final.pth"


def assert_as_upstream(name, detect):
    with np.load(DATA / f"{name}.npz") as stored:
        for index, photo in enumerate(PHOTOS):
            theirs = {key[:-2]: stored[key] for key in stored if key.endswith(f"_{index}")}
            ours, expected = detect(photo), found(theirs["boxes"], theirs["scores"], theirs["labels"])
            assert_match([from_runtime(ours)], [expected._replace(masks=theirs.get("masks"))], **EXACT)
            if "keypoints" in theirs:
                best_first = theirs["keypoints"][np.argsort(-theirs["scores"], kind="stable")]
                # A point is the highest cell of a map, and rounding may prefer another of nearly that height.
                assert (abs(ours.keypoints - best_first).max(2) < 0.05).mean() > 0.98


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files("group-norm", tmp_path_factory.mktemp("group-norm"))


@pytest.mark.parametrize("name", VARIANTS)
def test_each_network_gives_upstreams_detections(name, tmp_path):
    source = load_source(*write_files(name, tmp_path))
    assert source.reference_is_ours
    assert_as_upstream(name, source.detect)


@pytest.mark.parametrize("name", slow("group-norm"))
@pytest.mark.usefixtures("cpu_bodies_only")
def test_the_exported_file_gives_upstreams_detections(name, tmp_path):
    to_onnx(load_source(*write_files(name, tmp_path)), tmp_path / "model.onnx")
    with runtime.load(tmp_path / "model.onnx") as model:
        assert_as_upstream(name, lambda photo: model.detect([photo])[0])


@pytest.mark.slow
def test_run_writes_upstreams_coco_results_for_real_photos(tmp_path):
    folder = shared("whole/maskrcnn-benchmark/mask-c4")
    expected = json.loads((folder / "expected.json").read_text())
    photos = sorted({photo_of(row) for row in expected})
    model, results = tmp_path / "model.onnx", tmp_path / "results.json"
    assert run("export", folder / "config.yaml", "--weights", folder / "model_final.pth", "-o", model).status == 0
    assert run("run", model, *photos, "-o", results).status == 0
    rows = json.loads(results.read_text())
    assert len(rows) == len(expected)
    for theirs in expected:
        rivals = [row for row in rows if (row["image_id"], row["category_id"]) == (theirs["image_id"], theirs["label"])]
        assert min(np.abs(np.subtract(row["bbox"], theirs["bbox"])).max() for row in rivals) < 0.05


def photo_of(row):
    return shared("coco/images") / f"{row['image_id']:012}.jpg"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask-fpn", "mask-c4"])
def test_real_photos_give_upstreams_boxes_and_masks(name):
    folder = shared(f"whole/maskrcnn-benchmark/{name}")
    source = load_source(folder / "config.yaml", folder / "model_final.pth")
    expected = json.loads((folder / "expected.json").read_text())
    for path in {photo_of(row) for row in expected}:
        rows = [row for row in expected if photo_of(row) == path]
        ours = from_runtime(source.detect(np.array(Image.open(path).convert("RGB"))))
        theirs = found(*([row[key] for row in rows] for key in ("xyxy", "score", "label")))
        assert_match([ours._replace(masks=None)], [theirs], **EXACT)
        masks = [coco_masks.decode(row["segmentation"]) for row in rows if "segmentation" in row]
        theirs = theirs._replace(masks=np.packbits(masks, axis=-1))  # only the best few have one
        assert_match(*([Found(*(part[: len(masks)] for part in side))] for side in (ours, theirs)), **EXACT)


def test_a_config_alone_gives_the_post_processor_and_with_weights_the_proposer(files):
    alone, proposer = load_source(files[0]).spec, load_source(*files, proposals_only=True).spec
    assert (alone.kind, proposer.kind) == ("postprocessor", "proposer")
    assert alone.proposals == proposer.proposals


def test_settings_reach_the_spec_and_the_class_count_comes_from_the_checkpoint(files, tmp_path):
    settings = {key: value for key, value in VARIANTS["group-norm"].items() if not key.endswith("NUM_CLASSES")}
    settings["MODEL.BACKBONE.OUT_CHANNELS"] = settings.pop("MODEL.RESNETS.BACKBONE_OUT_CHANNELS")  # its older name
    overrides = {"MODEL.MASK_ON": False, "MODEL.DEVICE": "cpu", "MODEL.ROI_HEADS.SCORE_THRESH": 0.3}
    spec = load_source(write_config(settings, tmp_path / "zoo.yaml"), files[1], overrides).spec
    assert (spec.detections.num_classes, spec.detections.score_thresh, spec.extra_outputs) == (3, 0.3, [])
    assert spec.detections.nms_inclusive and spec.proposals.nms_inclusive


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("MODEL.RETINANET_ON", True, "RetinaNet"),
        ("MODEL.BACKBONE.CONV_BODY", "FBNet", "CONV_BODY 'FBNet'"),
        ("MODEL.RPN.RPN_HEAD", "FBNet.rpn_head", "RPN_HEAD"),
        ("TEST.BBOX_AUG.ENABLED", True, "test-time augmentation"),
        ("MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS", True, "POSTPROCESS_MASKS"),
        ("MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR", True, "SHARE_BOX_FEATURE_EXTRACTOR"),
        ("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", 0, "unlimited"),
        ("MODEL.ROI_BOX_HEAD.POOLER_SCALES", "(0.25, 0.0625)", "POOLER_SCALES"),
        ("MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM", "wide", "MLP_HEAD_DIM is 'wide'"),
        ("MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM", 8, "wrong shape"),
        ("MODEL.GROUP_NORM.DIM_PER_GP", 3, "DIM_PER_GP is 3"),
        ("DATALOADER.SIZE_DIVISIBILITY", 0, "SIZE_DIVISIBILITY"),
        ("MODEL.RPN.ASPECT_RATIOS", "(0.3, 1.0, 3.0)", "other anchors"),
        ("MODEL.ROI_HEADS.SCORE_TRESH", 0.5, "Did you mean 'MODEL.ROI_HEADS.SCORE_THRESH'"),
        ("MODEL.ROI_HEADS.USE_SOFT_NMS", True, "USE_SOFT_NMS"),
        ("MODEL.MASK_ON", False, "no place for"),
    ],
)
def test_what_would_not_be_reproduced_is_refused_by_name(files, tmp_path, key, value, cause):
    config = write_config(VARIANTS["group-norm"] | {key: value}, tmp_path / "config.yaml")
    with pytest.raises(InputError, match=re.escape(cause)):
        load_source(config, files[1])
