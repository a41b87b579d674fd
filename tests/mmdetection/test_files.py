"""Configs and checkpoints as mmdetection's own tools write them."""

import re

import pytest
import torch
from mmengine.runner import Runner

from rpnkit.errors import InputError, RequirementError
from rpnkit.frameworks import load_source
from support.comparing import through_the_reference
from support.mmdetection import ZOO, narrowed, photos, predict, save, seeded_model
from support.seeded import CLASSES
from tests.mmdetection.families import CASCADE, FASTER, assert_same, model_of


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
