"""Configs and checkpoints as mmdetection's own tools write them."""

import re
from copy import deepcopy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmengine.hooks import EMAHook
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from PIL import ExifTags, Image

from rpnkit import runtime
from rpnkit.errors import InputError, RequirementError
from rpnkit.frameworks import load_source
from rpnkit.runtime.photos import read_photo
from support.comparing import through_the_reference
from support.mmdetection import ZOO, narrowed, photos, predict, save, seeded_model
from support.seeded import CLASSES
from tests.mmdetection.families import CASCADE, FASTER, MASK, assert_same, model_of


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return save(model_of("faster"), tmp_path_factory.mktemp("faster"))


def inheriting(base, folder, text):
    (folder / "mine.py").write_text(f"_base_ = {str(base)!r}\n{text}\n")
    return folder / "mine.py"


class _Dataset(list):
    """The trainer saves a dataset's `metainfo`."""

    @property
    def metainfo(self):
        return {"classes": CLASSES, "palette": [(220, 20, 60)] * 4}


def test_the_trainers_own_config_and_checkpoint_give_its_model(tmp_path):
    model = seeded_model(narrowed(FASTER))
    runner = Runner(
        model,
        str(tmp_path),
        train_dataloader=torch.utils.data.DataLoader(_Dataset([0])),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_scope="mmdet",
        log_level="ERROR",
        cfg=model.cfg,
    )
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.message_hub.update_scalar("train/loss", 1.5)  # which it pickles as a HistoryBuffer
    runner.save_checkpoint(str(tmp_path), "epoch_1.pth", save_param_scheduler=False)
    source = load_source(next(tmp_path.glob("*.py")), tmp_path / "epoch_1.pth")
    assert source.spec.class_names == CLASSES
    assert_same([through_the_reference(source, photos()[1])], predict(model, photos()[1:2]))


def test_the_class_count_comes_from_the_checkpoint(tmp_path):
    config, weights = save(model_of("cascade"), tmp_path)
    config.write_text(config.read_text().replace("'num_classes': 4", "'num_classes': 80"))
    spec = load_source(config, weights).spec
    assert (spec.detections.num_classes, spec.class_names) == (4, None)  # COCO's 80 names do not fit


def test_class_names_come_from_the_config_where_the_checkpoint_has_none(files, tmp_path):
    config = inheriting(files[0], tmp_path, f"test_dataloader = dict(dataset=dict(metainfo=dict(classes={CLASSES})))")
    assert load_source(config, files[1]).spec.class_names == CLASSES


def test_class_names_may_be_in_a_file_that_the_config_names(files, tmp_path):
    (names := tmp_path / "names.txt").write_text("\n".join(CLASSES) + "\n")
    text = f"test_dataloader = dict(dataset=dict(metainfo=dict(classes={str(names)!r})))"
    assert load_source(inheriting(files[0], tmp_path, text), files[1]).spec.class_names == CLASSES

    torch.save(torch.load(files[1]) | {"meta": {"dataset_meta": {"classes": str(names)}}}, tmp_path / "pointing.pth")
    assert load_source(files[0], tmp_path / "pointing.pth").spec.class_names is None  # a checkpoint opens no file


def test_a_mask_head_may_keep_the_zoos_class_count(tmp_path):
    config = narrowed(MASK)
    config.model.roi_head.mask_head.num_classes = 80
    source = load_source(*save(model := seeded_model(config), tmp_path))
    assert_same([through_the_reference(source, photos()[1])], predict(model, photos()[1:2]))


def test_the_ema_hooks_average_is_taken_and_named(files, tmp_path):
    average, hook = model_of("faster"), EMAHook()
    hook.before_run(runner := SimpleNamespace(model=deepcopy(average)))
    runner.model.roi_head.bbox_head.fc_cls.bias.data += 1  # training moves on
    saved = {"meta": {}, "state_dict": deepcopy(runner.model.state_dict())}
    hook.before_save_checkpoint(runner, saved)
    torch.save(saved, tmp_path / "ema.pth")
    for key, model in ((None, average), ("ema_state_dict", runner.model)):
        source = load_source(files[0], tmp_path / "ema.pth", weights_key=key)
        torch.testing.assert_close(source.original.model.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert "state_dict is the moving average, and ema_state_dict the raw weights" in source.notes[0]


@pytest.mark.parametrize("stage", ["rpn", "rcnn"])
@pytest.mark.parametrize("nms", ["type='soft_nms', iou_threshold=0.4, min_score=0.05", "type='nms', iou_thr=0.4"])
def test_the_advice_for_soft_nms_applies_and_an_older_key_is_read(tmp_path, stage, nms):
    config = inheriting(
        ZOO / FASTER, tmp_path, f"model = dict(test_cfg=dict({stage}=dict(nms=dict(_delete_=True, {nms}))))"
    )
    overrides = {f"model.test_cfg.{stage}.nms.type": "nms"}
    spec = load_source(config, overrides=overrides, random_weights=True).spec
    assert (spec.proposals if stage == "rpn" else spec.detections).nms_thresh == 0.4
    overrides[f"model.test_cfg.{stage}.nms.iou_threshold"] = 0.2
    spec = load_source(config, overrides=overrides, random_weights=True).spec
    assert (spec.proposals if stage == "rpn" else spec.detections).nms_thresh == 0.2
    if stage == "rpn":
        assert load_source(config, overrides=overrides).spec.proposals == spec.proposals


def write_photo(path):
    """The kind of file that its name says."""
    colour, turned = photos()[1], Image.Exif()
    grey, turned[ExifTags.Base.Orientation] = colour[..., 1], 6
    if path.stem in ("16-bit", "float"):
        cv2.imwrite(str(path), grey.astype(np.uint16) * 256 + 17 if path.stem == "16-bit" else grey / np.float32(7))
    else:
        pixels = {"colour": colour, "grey": grey, "four": np.dstack([colour, grey[::-1]])}[path.stem]
        Image.fromarray(pixels).save(path, exif=turned)


@pytest.mark.parametrize(
    ("colour_type", "channels", "name"),
    [
        ("color", 3, "colour.jpg"),
        ("color_ignore_orientation", 3, "colour.jpg"),
        ("unchanged", 3, "colour.jpg"),
        ("grayscale", 1, "grey.jpg"),
        ("grayscale_ignore_orientation", 1, "grey.jpg"),
        ("unchanged", 1, "16-bit.png"),
        ("unchanged", 1, "float.tif"),
        ("unchanged", 4, "four.png"),
    ],
)
def test_a_file_reaches_the_network_as_mmdetections_loader_gives_it(files, tmp_path, colour_type, channels, name):
    write_photo(path := tmp_path / name)
    init_default_scope("mmdet")
    overrides = {
        "test_dataloader.dataset.pipeline.0.type": "LoadImageFromFile",
        "test_dataloader.dataset.pipeline.0.color_type": colour_type,
        "test_dataloader.dataset.pipeline.0.to_float32": name.startswith("16-bit"),
        "model.backbone.in_channels": channels,
        "model.data_preprocessor": {"type": "DetDataPreprocessor", "mean": [100], "std": [50], "pad_size_divisor": 32},
    }
    source = load_source(files[0], overrides=overrides, random_weights=True)
    model = source.original.model
    steps = [step for step in model.cfg.test_dataloader.dataset.pipeline if step.type != "LoadAnnotations"]
    loaded = Compose(steps)({"img_path": str(path), "img_id": 0})
    expected = model.data_preprocessor({key: [value] for key, value in loaded.items()}, False)["inputs"].numpy()
    (batch,) = runtime.preprocess(source.spec, [read_photo(path, spec=source.spec)])
    # Floats are resized at torch's coordinates, which differ from OpenCV's in their last bits.
    a_hundredth_of_a_level = np.ptp(expected) / 255 / 100
    np.testing.assert_allclose(batch.inputs["images"], expected, rtol=0, atol=a_hundredth_of_a_level, strict=True)


def test_a_config_of_the_zoo_is_built_with_no_download(monkeypatch):
    monkeypatch.setattr("mmengine.runner.checkpoint.load_url", lambda *_, **__: pytest.fail("It downloads."))
    spec = load_source(ZOO / CASCADE, random_weights=True).spec
    assert (spec.class_names[0], spec.extra_outputs, spec.preprocess.max_size) == ("person", ["masks"], 1333)
    assert load_source(ZOO / CASCADE).spec.proposals == spec.proposals  # the post-processor, which needs no weights


def test_a_config_may_import_its_classes(files, tmp_path):
    imports = "from mmcv.ops import RoIAlign, nms\nfrom mmdet.models import FasterRCNN, RPNHead\n"
    text = re.sub("'type': '(RoIAlign|nms|FasterRCNN|RPNHead)'", r"'type': \1", files[0].read_text())
    (tmp_path / "imports.py").write_text(imports + text)
    expected = load_source(*files).spec
    assert load_source(tmp_path / "imports.py", files[1]).spec == expected
    assert load_source(tmp_path / "imports.py").spec.proposals == expected.proposals


def test_set_takes_the_configs_own_keys(files):
    overrides = {"model.test_cfg.rcnn.score_thr": "0.4", "test_dataloader.dataset.pipeline.1.scale": "[500,300]"}
    spec = load_source(*files, overrides).spec
    assert (spec.detections.score_thresh, spec.preprocess.min_size, spec.preprocess.max_size) == (0.4, 300, 500)
    assert load_source(*files, {"scale": "[500,300]"}).spec.preprocess == spec.preprocess


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("model.test_cfg.rcnn.score_th", "score_thr"),
        ("model.backbone.dept", "cannot build"),
        ("test_pipeline.1.scale", "test_dataloader"),  # the config's own copy of it, which nothing reads
        ("test_dataloader.dataset.scale", "Unknown key"),
        ("model.roi_head.test_cfg", "from model.test_cfg"),
        ("test_dataloader.1.dataset.pipeline.1.scale", "only the first"),
        ("scale", "two whole numbers"),
    ],
)
def test_a_key_that_would_change_nothing_is_refused(files, key, words):
    with pytest.raises(InputError, match=words):
        load_source(*files, {key: 1})


def test_a_module_that_the_config_imports_is_named_when_it_is_missing(files, tmp_path):
    config = inheriting(files[0], tmp_path, "custom_imports = dict(imports=['my_backbones'])")
    with pytest.raises(RequirementError, match="my_backbones"):
        load_source(config, files[1])


@pytest.mark.parametrize(
    "text",
    [
        "val_dataloader = dict(_delete_=True, dataset=dict(pipeline=test_pipeline))",
        "val_dataloader = None",
        "test_dataloader = [dict(dataset=dict(pipeline=test_pipeline))] * 2",
    ],
)
def test_a_config_with_no_test_set_still_gives_its_own_resize(files, tmp_path, text):
    resize = {"type": "Resize", "scale": (300, 180), "keep_ratio": True}
    pipeline = [{"type": "LoadImageFromFile"}, resize, {"type": "PackDetInputs"}]
    config = inheriting(files[0], tmp_path, f"test_dataloader = None\ntest_pipeline = {pipeline}\n{text}")
    spec = load_source(config, files[1]).spec
    assert (spec.preprocess.min_size, spec.preprocess.max_size, spec.assumed) == (180, 300, {})


def test_a_yaml_dump_with_weights_runs_no_code(files, tmp_path):
    dump = tmp_path / "dump.yaml"
    dump.write_text(f"model: {{type: FasterRCNN}}\nwork_dir: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    with pytest.raises(InputError, match="never runs code"):
        load_source(dump, files[1])
    assert not (tmp_path / "ran").exists()
