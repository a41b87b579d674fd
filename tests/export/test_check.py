"""`export` and `accelerate` give the model's own boxes, or refuse."""

import pytest
import torch
from torch import nn
from torchvision.models.detection.roi_heads import RoIHeads

import rpnkit
from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export import Proposals, to_onnx, writer
from rpnkit.export.networks import as_source
from rpnkit.frameworks import load_source
from support import field_models, seeded
from support.cases import small_spec
from support.comparing import assert_match, from_runtime, portraits, through_the_reference
from support.field_models import detector, stem
from support.tiny import predict

pytestmark = pytest.mark.usefixtures("cpu_bodies_only")

PHOTOS = portraits()
THIN = seeded.photo(40, 640)


def assert_exports_its_own_boxes(model, path, photos=PHOTOS, **options):
    spec = to_onnx(model, path, **options)
    with runtime.load(path) as exported:
        assert_match([from_runtime(found) for found in exported.detect(photos)], predict(model, photos), pixels=0.05)
    return spec


def test_a_backbone_that_collects_its_maps_with_hooks_gives_its_own_boxes(tmp_path):
    model = field_models.hooked()
    assert_match(predict(rpnkit.accelerate(model), PHOTOS), predict(model, PHOTOS), pixels=0.01)
    assert assert_exports_its_own_boxes(model, tmp_path / "model.onnx", [*PHOTOS, THIN]).valid_sizes is None


def test_a_step_patched_on_the_class_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(RoIHeads, "postprocess_detections", RoIHeads.postprocess_detections)  # to be put back
    fast, model = rpnkit.accelerate(detector(stem())), field_models.patched_class()
    for use in (
        lambda: to_onnx(model, tmp_path / "m"),
        lambda: rpnkit.accelerate(model),
        lambda: predict(fast, PHOTOS),
    ):
        with pytest.raises(InputError, match=r"RoIHeads.postprocess_detections, which has been patched on the class"):
            use()


@pytest.mark.slow
def test_windows_that_tracing_counted_are_refused_and_the_earlier_file_stays(tmp_path):
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(InputError, match=r"tracing fixed a size.*leaves out ordinary photos"):
        to_onnx(field_models.padded_windows(), tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_swin_gives_its_own_boxes_and_refuses_the_sizes_where_it_stops_shifting(tmp_path):
    assert_exports_its_own_boxes(field_models.swin(), tmp_path / "model.onnx")
    with runtime.load(tmp_path / "model.onnx") as exported, pytest.raises(InputError, match="40x640 does not suit"):
        exported.detect([THIN])


@pytest.mark.slow
def test_a_fixed_size_vit_gives_its_own_boxes(tmp_path):
    spec = assert_exports_its_own_boxes(field_models.fixed_size_vit(), tmp_path / "model.onnx", [*PHOTOS, THIN])
    assert str(spec.valid_sizes) == "of exactly 224x224"


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, maps):
        return self.function(maps)


def ending_in(function):
    return detector(nn.Sequential(stem(), Applies(function)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda maps: maps + 0.01 * torch.compiler.is_exporting(), "features_0 is off by"),
        (lambda maps: maps.flip(0) if maps.shape[0] > 2 else maps, r"on 3 made-up image\(s\).*features_0 is off by"),
    ],
)
def test_a_network_that_traces_to_something_else_is_refused(function, cause, tmp_path):
    with pytest.raises(InputError, match=f"does not match the model's own call.*{cause}"):
        to_onnx(ending_in(function), tmp_path / "model.onnx", proposals_only=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda maps: maps if maps.sum() > 0 else -maps, r"cannot trace backbone.1 \(Applies\)"),
        (lambda maps: maps.cummax(1).values, r"operator aten.cummax, in backbone.1 \(Applies\)"),
    ],
)
def test_a_failure_of_the_exporter_is_one_message_that_names_the_module(function, cause, tmp_path, capfd):
    with pytest.raises(InputError, match=cause) as caught:
        to_onnx(ending_in(function), tmp_path / "model.onnx", proposals_only=True)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_an_end_to_end_file_is_checked_as_it_is_written(monkeypatch, tmp_path):
    def with_other_means(model, spec, take_photos=writer.take_photos):
        take_photos(model, spec.replace(preprocess=spec.preprocess.replace(mean=(0.5, 0.456, 0.406))))

    monkeypatch.setattr(writer, "take_photos", with_other_means)
    with pytest.raises(InputError, match=r"prepare a photo differently, by 3.8\d grey levels"):
        to_onnx(detector(stem()), tmp_path / "model.onnx", proposals_only=True, end_to_end=True)


@pytest.mark.parametrize("options", [{"end_to_end": True}, {"precision": "int8", "calibration": PHOTOS}])
def test_what_needs_photos_is_refused_before_tracing_a_model_that_takes_none(options, tmp_path):
    phases = []
    with pytest.raises(InputError, match="needs a model that takes photos"):
        to_onnx(small_spec(), tmp_path / "model.onnx", progress=phases.append, **options)
    assert not phases


def test_another_recipe_for_a_frameworks_model_is_refused(tmp_path):
    model = detector(stem())
    recipe = load_source(model).spec.preprocess.replace(min_size=64)
    with pytest.raises(InputError, match="preprocess is for your own network"):
        to_onnx(model, tmp_path / "model.onnx", preprocess=recipe)


class OwnNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.proposals, self.head = Proposals(small_spec()), nn.Conv2d(3, 1, 1)


def test_a_recipe_for_your_own_network_is_used():
    recipe = load_source(detector(stem())).spec.preprocess
    assert as_source(OwnNetwork(), False, recipe).spec.preprocess == recipe


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_backbone_is_read_as_the_module_that_it_wraps():
    model, truth = detector(stem()), predict(detector(stem()), PHOTOS[:1])
    model.backbone = torch.compile(model.backbone, backend="eager")
    assert_match([through_the_reference(load_source(model), PHOTOS[0])], truth, pixels=0.01)


def test_accelerate_keeps_a_subclass_with_its_own_train():
    model = detector(stem())

    class FrozenBackbone(type(model)):
        def train(self, mode=True):
            super().train(mode).backbone.eval()
            return self

    model.__class__ = FrozenBackbone
    fast = rpnkit.accelerate(model).train()
    assert isinstance(fast, FrozenBackbone) and fast.rpn.training and not fast.backbone.training
    assert_match(predict(fast.eval(), PHOTOS), predict(model, PHOTOS), pixels=0.01)


class FocalHeads(RoIHeads):
    def forward(self, features, proposals, image_shapes, targets=None):
        detections, losses = super().forward(features, proposals, image_shapes, targets)
        return detections, {name: loss**2 for name, loss in losses.items()}


class FilteringHeads(RoIHeads):
    def forward(self, *arguments):
        detections, losses = super().forward(*arguments)
        return [{key: rows[found["scores"] > 0] for key, rows in found.items()} for found in detections], losses


@pytest.mark.slow
def test_harmless_changes_are_accepted(tmp_path):
    model = detector(stem())
    model.roi_heads.__class__ = FocalHeads
    model.transform.resize = lambda image, target=None: (image, target)
    model.transform.normalize = lambda image: image
    assert_match(predict(rpnkit.accelerate(model), PHOTOS), predict(model, PHOTOS), pixels=0.01)
    assert_exports_its_own_boxes(model, tmp_path / "model.onnx")


def test_a_subclass_that_filters_is_refused_even_where_it_drops_nothing():
    model = detector(stem())
    model.roi_heads.__class__ = FilteringHeads
    with pytest.raises(InputError, match=r"roi_heads \(FilteringHeads\), which overrides forward and so does more"):
        rpnkit.accelerate(model)
