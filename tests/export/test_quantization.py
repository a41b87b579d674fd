"""INT8: what it keeps, how it says so, and that each runtime can take what it writes."""

from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export import to_onnx
from rpnkit.export.quantization import calibration_photos, quantize_networks
from rpnkit.export.quantization.calibration import Found, run
from rpnkit.export.quantization.photos import network_inputs
from rpnkit.plugins import build_engine
from rpnkit.runtime.agreement import least_agreement, lost_objects, measure_agreement
from rpnkit.runtime.formats.bodies import select_bodies
from rpnkit.spec import PreprocessSpec
from rpnkit.spec.quantization import AgreementRule, QuantizationSpec
from support import families, seeded
from support.cases import missing
from support.models import exported_seeded

RULE = AgreementRule()
PHOTOS = seeded.photos(3)


def in_float():
    """It is too narrow for Winograd's bodies, so it is the graph as traced."""
    return ir.load(exported_seeded()), runtime.read_spec(exported_seeded())


@cache
def quantized(min_agreement):
    return quantize_networks(*in_float(), PHOTOS, min_agreement, lambda phase: None)


def agreement_of(model):
    original, spec = in_float()
    expected, found = (map(Found.of, run(each, network_inputs(spec, PHOTOS))) for each in (original, model))
    return measure_agreement(zip(expected, found, strict=True), RULE)


def without_objects():
    model, spec = in_float()
    (bias,) = (value for name, value in model.graph.initializers.items() if name.endswith("cls_score.bias"))
    bias.const_value = ir.tensor(np.float32([100, 0, 0, 0, 0]), name=bias.name)
    return model, spec


def objects(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return SimpleNamespace(boxes=table[:, :4], scores=table[:, 4], labels=table[:, 5])


@pytest.mark.parametrize(
    ("found", "lost"),
    [
        ([(0, 0, 10, 11, 0.8, 1), (0, 0, 10, 9, 0.7, 1)], []),
        ([(0, 0, 10, 10, 0.8, 1)], [1]),  # one object cannot stand for two
        ([(0, 0, 10, 10, 0.8, 2)], [0, 1]),
        ([(0, 0, 10, 10, 0.6, 1)], [0]),
        ([(0, 0, 10, 21, 0.8, 1)], [0, 1]),
        ([], [0, 1]),
    ],
)
def test_a_confident_object_is_lost_unless_its_class_place_and_score_stay(found, lost):
    expected = objects((0, 0, 10, 10, 0.9, 1), (0, 0, 10, 9, 0.7, 1), (50, 50, 60, 60, 0.4, 1))
    assert lost_objects(expected, objects(*found), RULE) == lost


def test_more_objects_hold_a_model_closer_to_its_record():
    record = QuantizationSpec(min_agreement=0.95, photos=9, objects=200, kept=192, int8_layers=1, int8_share=1)
    assert 0.8 < least_agreement(record, 20) < least_agreement(record, 2000) < 0.96


def test_the_record_states_the_agreement_that_the_model_has():
    model, record = quantized(0)
    assert agreement_of(model) == (record.kept, record.objects)
    assert record.objects > 20 and record.agreement > 0.5
    assert (record.float_layers, record.int8_share) == ((), 1)


@pytest.mark.slow
def test_the_most_harmful_layers_stay_in_float_until_the_agreement_holds():
    model, record = quantized(1)
    assert agreement_of(model) == (record.objects, record.objects)
    assert quantized(0)[1].kept < record.objects and 0 < record.int8_share < 1


def test_no_sum_of_two_products_overflows_16_bits_on_a_cpu_without_vnni():
    stored = [value.const_value.numpy() for value in quantized(0)[0].graph.initializers.values()]
    largest = max(np.abs(array.astype(int)).max() for array in stored if array.dtype == np.int8)
    assert 0 < 2 * 255 * largest < 2**15


def test_the_stages_stay_in_float32():
    for function in quantized(0)[0].functions.values():
        assert not any(node.op_type == "QuantizeLinear" for node in function.all_nodes())


def test_a_gpu_gets_symmetric_int8_that_agrees_too():
    model = quantized(0)[0].clone()
    select_bodies(model, "cuda")
    outputs = model.functions["rpnkit", "Int8Parameters_gpu", ""].outputs
    constants = [value.producer().attributes["value"].as_tensor().numpy() for value in outputs]
    zero_points = [array for array in constants if array.dtype != np.float32]
    assert zero_points and all(array.dtype == np.int8 and array == 0 for array in zero_points)
    kept, count = agreement_of(model)
    assert kept > count / 2


def test_only_an_agreement_of_zero_needs_no_objects():
    with pytest.raises(InputError, match="--min-agreement 0"):
        quantize_networks(*without_objects(), PHOTOS[:1], None, lambda phase: None)
    _, record = quantize_networks(*without_objects(), PHOTOS[:1], 0, lambda phase: None)
    assert (record.objects, record.int8_share) == (0, 1) and "The loss is unknown" in record.summary()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("int8", None, None), "Give --calibration"),
        (("int8", PHOTOS, 95), "a share from 0 to 1"),
        (("int8", PHOTOS, float("nan")), "a share from 0 to 1"),
        (("fp32", PHOTOS, None), "Add --precision int8"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        calibration_photos(*options)


class _EveryKindOfLayer(nn.Module):
    """Grouped and dilated convolutions, GroupNorm, and a transformer's linear layers on channels-last maps."""

    def __init__(self, width):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=2),
            nn.GroupNorm(2, width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
        )
        self.mixer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 16), nn.GELU(), nn.Linear(16, width))

    def forward(self, features):
        features = features + self.convolutions(features)
        return features + self.mixer(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", [families.cascade, families.c4])
def test_each_family_exports_in_int8_keeps_its_objects_and_builds(family, tmp_path):
    detector, path = family(), tmp_path / "model.onnx"
    levels = next(module.levels for module in detector.modules() if hasattr(module, "levels"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        levels[0] = nn.Sequential(levels[0], _EveryKindOfLayer(levels[0].out_channels))
    recipe = PreprocessSpec(
        resize="float-bilinear", min_size=64, max_size=128, pixel_scale=1 / 255, mean=(0.5,) * 3, std=(0.25,) * 3
    )
    spec = to_onnx(detector, path, precision="int8", calibration=PHOTOS, min_agreement=0, preprocess=recipe)
    assert spec == runtime.read_spec(path) and spec.quantization.int8_share == 1
    assert spec.quantization.objects > 10 and spec.quantization.agreement > 0.5
    if not find_spec("tensorrt_rtx"):
        missing("needs tensorrt-rtx")
    assert build_engine(path, tmp_path / "model.plan", lowering="plain", image_size="64x96").warnings == ()
