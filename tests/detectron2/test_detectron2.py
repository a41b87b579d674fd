import copy
import pickle
import re

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from PIL import Image

import rpnkit
from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export import to_onnx
from rpnkit.frameworks import adapt, load_source
from support import seeded
from support.comparing import assert_match, found, from_runtime, through_the_reference
from support.seeded_detectron2 import spread
from tests.cli.running import rpnkit as run
from tests.detectron2.small import assert_same, instances, photos, predict, predictor, write_files


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def exported(files):
    config, weights = files
    result = run("export", config, "--weights", weights, "-o", config.with_suffix(".onnx"))
    assert result.status == 0, result.err
    return config.with_suffix(".onnx")


@pytest.fixture(scope="module")
def photos_and_truth(files):
    """The blank frame shares its shape, and so its batch, with its two neighbours."""
    frames = [seeded.photo(301, 777), np.zeros((301, 777, 3), np.uint8), seeded.photo(301, 777, seed=1)]
    return [*photos(), *frames], instances(predictor(*files), [*photos(), *frames])


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_exported_file_gives_detectron2s_detections(exported, photos_and_truth, batch_size):
    given, truth = photos_and_truth
    with runtime.load(exported) as model:
        results = model.detect(given, batch_size)
    # On the blank frame scores tie, and detectron2 has no rule for ties.
    assert_same([*results[:4], results[5]], [*truth[:4], truth[5]])


def test_verify_passes_against_the_config_and_fails_against_another_threshold(files, exported, tmp_path):
    Image.fromarray(photos()[0]).save(tmp_path / "1.png")
    command = ("verify", exported, "--data", tmp_path / "1.png", "--reference", files[0], "--weights", files[1])
    assert run(*command).status == 0
    assert run(*command, "--set", "MODEL.ROI_HEADS.NMS_THRESH_TEST=0.3").status == 1


def test_the_source_runs_detectron2s_own_code_as_its_predictor_does(files, photos_and_truth):
    source, (given, truth) = load_source(*files), photos_and_truth
    assert_same([source.detect(photo) for photo in given[:2]], truth[:2])
    for photo in given:
        (batch,) = runtime.preprocess(source.spec, [photo])
        for name, theirs in source.inputs(photo).items():
            np.testing.assert_allclose(batch.inputs[name], theirs, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        {"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign", "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 2},
        {"MODEL.ANCHOR_GENERATOR.OFFSET": 0.5, "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.33, 1.0, 3.1]]},
        {"MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 24, "MODEL.RPN.BBOX_REG_WEIGHTS": (2.0, 2.0, 1.5, 1.5)},
        {"MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4"], "TEST.DETECTIONS_PER_IMAGE": 20, "INPUT.FORMAT": "RGB"},
        {"INPUT.MIN_SIZE_TEST": 0},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_settings_have_detectron2s_effect(files, overrides):
    photo, theirs = photos()[1], predictor(*files, overrides)
    truth = predict(theirs, [photo])
    assert_match([through_the_reference(load_source(*files, overrides), photo)], truth)
    theirs.model = rpnkit.accelerate(theirs.model)
    assert_match(predict(theirs, [photo]), truth)


def test_class_agnostic_heads_and_a_training_checkpoint(files, tmp_path):
    agnostic = {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True, "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True}
    trained, theirs = predictor(*files).model.state_dict(), predictor(files[0], None, agnostic)
    theirs.model.load_state_dict({name: trained[name][: len(t)] for name, t in theirs.model.state_dict().items()})
    optimizer = torch.optim.SGD(theirs.model.parameters(), 0.1)
    DetectionCheckpointer(theirs.model, str(tmp_path), save_to_disk=True, optimizer=optimizer).save("last", iteration=7)
    source, photo = load_source(files[0], tmp_path / "last.pth", agnostic), photos()[0]
    assert source.spec.detections.class_agnostic_boxes
    assert_match([through_the_reference(source, photo)], predict(theirs, [photo]))


def test_a_grey_model_gives_detectron2s_detections(files):
    grey = {"INPUT.FORMAT": "L", "MODEL.PIXEL_MEAN": [110.0], "MODEL.PIXEL_STD": [57.0]}
    source, photo = load_source(files[0], overrides=grey, random_weights=True), photos()[0][:, :, 1:2]
    spread(source.original.model, photo[:224, :256])
    assert_match([through_the_reference(source, photo)], [from_runtime(source.detect(photo))], 1, pixels=0.05)


def test_the_class_count_comes_from_the_checkpoint(files, tmp_path):
    config = tmp_path / "zoo.yaml"
    config.write_text(f"_BASE_: {files[0]}\nMODEL:\n  ROI_HEADS:\n    NUM_CLASSES: 80\n")
    assert load_source(config, files[1]).spec.detections.num_classes == 4
    with pytest.raises(InputError, match=r"cls_score.weight is \[5, 32\] but must be \[8, 32\]"):
        load_source(config, files[1], {"MODEL.ROI_HEADS.NUM_CLASSES": 7})


def test_the_config_that_training_dumps_gives_the_same_model(files, tmp_path):
    (tmp_path / "config.yaml").write_text(predictor(*files).cfg.dump())
    assert load_source(tmp_path / "config.yaml", files[1]).spec == load_source(*files).spec


def test_the_buffers_that_old_zoo_files_hold_are_ignored(files, tmp_path):
    zoo = pickle.loads(files[1].read_bytes())
    zoo["model"] |= {
        "pixel_mean": np.zeros((3, 1, 1)),
        "proposal_generator.anchor_generator.cell_anchors.0": np.ones(4),
    }
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(zoo))
    assert load_source(files[0], tmp_path / "old.pkl").spec.steps == load_source(*files).spec.steps


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool"}, "RoIPool"),
        ({"MODEL.BACKBONE.NAME": "my_backbone"}, "my_backbone"),
        ({"TEST.AUG.ENABLED": True}, "TEST.AUG"),
        ({"INPUT.FORMAT": "YUV-BT.601"}, "YUV"),
        ({"INPUT.FORMAT": "L"}, "'L' for a model of 3 channels"),
        ({"MODEL.RPN.NMS_TRESH": 0.5}, "Did you mean 'MODEL.RPN.NMS_THRESH'"),
        ({"MODEL.RPN.NMS_THRESH": "high"}, "MODEL.RPN.NMS_THRESH is 'high'"),
        ({"nms_thresh": 0.5}, "--set takes detectron2's own keys"),
    ],
)
def test_what_would_not_be_reproduced_is_refused_by_name(files, overrides, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        load_source(*files, overrides)


def test_proposals_only_exports_from_a_live_model_and_leaves_it_as_it_was(files, tmp_path):
    theirs, photo = predictor(*files, {"MODEL.META_ARCHITECTURE": "ProposalNetwork"}), photos()[0]
    spec = to_onnx(theirs.model.train(), tmp_path / "rpn.onnx", proposals_only=True)
    assert theirs.model.training
    assert spec.assumed == {"INPUT.MIN_SIZE_TEST": "800", "INPUT.MAX_SIZE_TEST": "1333", "INPUT.FORMAT": "BGR"}
    theirs.model.eval()
    theirs.aug.short_edge_length, theirs.aug.max_size = (800, 800), 1333
    truth = theirs(photo[:, :, ::-1])["proposals"]
    truth = found(truth.proposal_boxes.tensor, truth.objectness_logits.sigmoid(), np.zeros(len(truth)))
    with runtime.load(tmp_path / "rpn.onnx") as model:
        assert_match([from_runtime(model.detect([photo])[0])], [truth])


def test_a_function_source_takes_the_input_settings(files, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"from tests.detectron2.small import predictor\ndef model(): return predictor({str(files[0])!r}, None).model"
    )
    source = load_source(f"{tmp_path}/mine.py:model", files[1], {"INPUT.MIN_SIZE_TEST": 224})
    assert (source.spec.preprocess.min_size, list(source.spec.assumed)) == (224, ["INPUT.MAX_SIZE_TEST"])
    photo = photos()[0]
    assert_match([through_the_reference(source, photo)], predict(predictor(*files), [photo]))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_accelerate_gives_the_same_instances(files, photos_and_truth, layout):
    theirs = predictor(*files)
    theirs.model = rpnkit.accelerate(theirs.model.to(memory_format=layout))
    assert_same(instances(theirs, photos()), photos_and_truth[1][:3])


def batch_of_two():
    pair = [seeded.photo(224, 300), seeded.photo(250, 200, seed=1)]
    return [{"image": torch.from_numpy(photo[:, :, ::-1].copy()).permute(2, 0, 1)} for photo in pair]


@torch.no_grad()
def test_accelerate_keeps_the_other_ways_to_call_inference(files):
    model = predictor(*files).model
    fast = rpnkit.accelerate(model)
    ours, theirs = (m.inference(batch_of_two(), do_postprocess=False) for m in (fast, model))
    given = [m.inference(batch_of_two(), copy.deepcopy(theirs), do_postprocess=False) for m in (fast, model)]
    for a, b in [*zip(ours, theirs, strict=True), *zip(*given, strict=True)]:
        assert a.image_size == b.image_size and list(a.get_fields()) == list(b.get_fields())
        torch.testing.assert_close(a.pred_boxes.tensor, b.pred_boxes.tensor, atol=0.01, rtol=0)
        torch.testing.assert_close([a.scores, a.pred_masks], [b.scores, b.pred_masks], atol=1e-3, rtol=0)
        torch.testing.assert_close(a.pred_classes, b.pred_classes)


def test_accelerate_finds_nothing_as_detectron2_does(files):
    fast = rpnkit.accelerate(predictor(*files).model)
    fast.roi_heads.box_predictor.test_score_thresh = 1.0
    masks = fast(batch_of_two())[0]["instances"].pred_masks
    assert (masks.shape, masks.dtype) == ((0, 224, 300), torch.bool)


def test_accelerate_under_autocast_stays_near_the_float32_result(files):
    few = {"MODEL.RPN.POST_NMS_TOPK_TEST": 30, "TEST.DETECTIONS_PER_IMAGE": 8}  # a CPU may emulate bfloat16
    fast = rpnkit.accelerate(predictor(*files, few).model)
    results = []
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            instances = [result["instances"] for result in fast(batch_of_two()[:1])]
        results.append([found(i.pred_boxes.tensor, i.scores, i.pred_classes, i.pred_masks) for i in instances])
    assert_match(*results, least=0.7, pixels=3, score=0.05, mask_iou=0.8)  # bfloat16 has 8 bits


def test_an_accelerated_model_trains_the_same_weights_with_the_same_losses(files):
    model = predictor(*files, {"MODEL.MASK_ON": False}).model
    fast = rpnkit.accelerate(model).train()
    assert not model.training and all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    truth = Instances((224, 300), gt_boxes=Boxes(torch.tensor([[20.0, 30, 120, 200]])), gt_classes=torch.tensor([0]))
    losses = []
    for one in (fast, model.train()):
        torch.manual_seed(0)
        with EventStorage():
            losses.append(one([batch_of_two()[0] | {"instances": truth}]))
    torch.testing.assert_close(*losses)


def test_norms_in_training_mode_are_run_in_eval_mode_and_left_alone(files):
    model = predictor(files[0], None, {"MODEL.RESNETS.NORM": "BN", "MODEL.FPN.NORM": "BN"}).model.train()
    before, images = copy.deepcopy(model.state_dict()), torch.rand(2, 3, 64, 64)
    features = adapt(model).backbone(images)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(features, list(model.eval().backbone(images).values()))


def test_a_replaced_step_is_refused_but_a_hook_on_a_network_runs(files):
    model, calls = predictor(*files).model, []
    model.roi_heads.box_predictor.register_forward_hook(lambda *_: calls.append(1))
    fast = rpnkit.accelerate(model)
    calls.clear()  # of accelerate's own check
    fast(batch_of_two()[:1])
    assert calls == [1]
    model.proposal_generator.predict_proposals = lambda *_: None
    with pytest.raises(InputError, match="overrides predict_proposals"):
        adapt(model)
