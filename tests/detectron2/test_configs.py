"""LazyConfigs, projects' configs, and the models that are refused."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from detectron2 import model_zoo

from rpnkit.errors import InputError
from rpnkit.frameworks import adapt, load_source
from rpnkit.spec import ProposalSpec
from support.comparing import assert_match, through_the_reference
from tests.detectron2.small import photos, predict, predictor, write_files

ZOO = Path(model_zoo.__file__).parent / "configs"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("yaml"))


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("lazy"), "swin")


def extended(config, text):
    """A config that adds `text` to `config`."""
    start = "from .small import dataloader, model" if config.suffix == ".py" else f"_BASE_: {config.name}"
    config.with_stem("extended").write_text(f"{start}\n{text}\n")
    return config.with_stem("extended")


@pytest.mark.parametrize(
    "name",
    [
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml",
        "COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml",
    ],
)
def test_a_published_config_gives_the_same_spec_built_as_read(name):
    built = load_source(ZOO / name, proposals_only=True, random_weights=True)
    assert built.spec.proposals == ProposalSpec.from_file(ZOO / name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", "RetinaNet, a one-stage detector"),
        ("COCO-Detection/retinanet_R_50_FPN_1x.py", "RetinaNet, a one-stage detector"),
        ("COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml", "a Fast R-CNN"),
        ("Misc/semantic_R_50_FPN_1x.yaml", "no boxes"),
    ],
)
def test_a_model_with_no_rpn_is_refused_by_name_even_for_its_proposals(name, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load_source(ZOO / name, proposals_only=True, random_weights=True)
    assert "--proposals-only" not in str(refusal.value) and "RPN head" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MODEL: {META_ARCHITECTURE: PanopticFPN}", "a panoptic model"),
        (
            "MODEL: {ROI_MASK_HEAD: {NAME: PointRendMaskHead, FC_DIM: 64}, POINT_HEAD: {NUM_FC: 3}}",
            "PointRend",
        ),
        ("MODEL: {DENSEPOSE_ON: true, ROI_HEADS: {NAME: DensePoseROIHeads}}", "a DensePose model"),
    ],
)
def test_the_advice_of_a_refusal_works(files, text, cause):
    config = extended(files[0], text)
    with pytest.raises(InputError, match=f"{cause}.*--proposals-only") as refusal:
        load_source(config, files[1])
    assert load_source(config, files[1], proposals_only=True).spec.kind == "proposer"
    if advised := dict(re.findall(r"--set (\S+)=(\S+)", str(refusal.value))):
        assert load_source(config, files[1], advised).spec.kind == "detector"


def test_a_live_panoptic_model_gives_its_proposals_only(files):
    settings = {"MODEL.META_ARCHITECTURE": "PanopticFPN", "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32}
    model = predictor(files[0], None, settings).model
    with pytest.raises(InputError, match="a panoptic model"):
        adapt(model)
    assert len(load_source(model, overrides={"INPUT.MIN_SIZE_TEST": 96}, proposals_only=True).detect(photos()[2]))


def test_a_projects_own_keys_are_passed_over(files):
    config = extended(files[0], "MODEL: {MY_LOSS: {WEIGHT: 2}, RPN: {FOCAL_GAMMA: 2}}\nINPUT: {COLOR_AUG_SSD: true}")
    assert load_source(config, files[1]).spec == load_source(*files).spec


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MODEL: {PROPOSAL_GENERATOR: {NAME: RRPN}}", "rotated boxes"),
        ("MODEL: {ROI_HEADS: {NMS_TRESH_TEST: 0.3}}", "Did you mean 'MODEL.ROI_HEADS.NMS_THRESH_TEST'"),
        ("MODEL: {ROI_BOX_HEAD: {USE_SIGMOID_CE: true}}", "USE_SIGMOID_CE"),
        ("MODEL: {ROI_HEADS: {SOFT_NMS_ENABLED: true}}", "soft-NMS"),
        ("INPUT: {TEST_INPUT_TYPE: square}", "INPUT.TEST_INPUT_TYPE"),
        ("MODEL: {MASK_ON: false}", "no place for"),
    ],
)
def test_a_key_that_may_change_the_boxes_is_not_passed_over(files, text, cause):
    with pytest.raises(InputError, match=cause):
        load_source(extended(files[0], text), files[1])


def test_a_lazy_config_takes_its_own_keys_and_the_checkpoints_class_count(lazy):
    overrides = {"model.roi_heads.box_predictor.test_nms_thresh": 0.3, "INPUT.MIN_SIZE_TEST": 128}
    spec = load_source(extended(lazy[0], "model.roi_heads.num_classes = 80"), lazy[1], overrides).spec
    assert (spec.detections.num_classes, spec.detections.nms_thresh) == (4, 0.3)
    assert (spec.preprocess.min_size, spec.preprocess.max_size, spec.assumed) == (128, 256, {})


def test_reading_a_lazy_config_prints_no_traceback(lazy):
    script = f"from rpnkit import ProposalSpec; ProposalSpec.from_file({str(lazy[0])!r})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr


def test_a_lazy_config_may_resize_to_one_size(lazy):
    resize = (
        "from detectron2.data.transforms import Resize\ndataloader.test.mapper.augmentations = [Resize((150, 190))]"
    )
    config = extended(lazy[0], resize)
    ours = through_the_reference(load_source(config, lazy[1]), photos()[0])
    assert_match([ours], predict(predictor(config, lazy[1]), photos()[:1]), 1, pixels=0.05)
    with pytest.raises(InputError, match="MIN_SIZE_TEST would do nothing"):
        load_source(config, lazy[1], {"INPUT.MIN_SIZE_TEST": 400})


def test_of_several_test_sets_the_first_gives_the_resize(lazy):
    config = extended(lazy[0], "dataloader.test = [dataloader.test, dataloader.test]")
    assert load_source(config, lazy[1]).spec.preprocess == load_source(*lazy).spec.preprocess


@pytest.mark.parametrize(
    ("text", "overrides", "cause"),
    [
        ("dataloader.test.mapper.augmentations[0].interp = 3", {}, "one bilinear ResizeShortestEdge"),
        ("del model", {}, "has no `model`"),
        ("1 / 0", {}, "LazyConfig: ZeroDivisionError"),
        ("", {"MODEL.MASK_ON": False}, "names nothing in this LazyConfig"),
        ("", {"model.roi_heads.box_predictor.test_nms": 0.3}, "test_nms"),
    ],
)
def test_a_lazy_config_that_cannot_be_followed_is_refused(lazy, text, overrides, cause):
    with pytest.raises(InputError, match=cause):
        load_source(extended(lazy[0], text), lazy[1], overrides)
