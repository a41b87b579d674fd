"""The graph around the network, in stock ONNX Runtime, beside the host's code and the frameworks' own."""

import json

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from PIL import Image

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export.end_to_end import resizing, sizes, take_photos
from rpnkit.export.end_to_end.tensors import Builder
from rpnkit.runtime.formats.bodies import serialize_for
from rpnkit.runtime.preprocessing import resized_size
from rpnkit.spec import METADATA_KEY
from support import seeded
from support.cuda_provider import emulated_session
from support.models import exported_seeded, session
from tests.runtime.specs import RECIPES, detector_spec, end_to_end_toy
from tests.runtime.test_processing import ROUNDING, noise, transform_of

DIALECTS = list(RECIPES)
PHOTO_SIZES = [(97, 61), (301, 777), (192, 320), (96, 128), (1, 1), (2, 150), (150, 1), (900, 200), (31, 30), (7, 5)]


def network_inputs(spec, tmp_path):
    """A function from photos to the inner `images` and `image_sizes`."""
    model = onnx.load(end_to_end_toy(tmp_path / "toy.onnx", spec))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("images", "image_sizes"))
    stock = session(model.SerializeToString())
    return lambda *photos: stock.run(["images", "image_sizes"], {"photos": np.stack(photos)})


@pytest.mark.parametrize("limits", [(800, 1333), (320, 640), (512, 1024), (1000, 600), (600, 10**9)])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_sizes_round_as_float64_does(dialect, limits):
    recipe = detector_spec(dialect, min_size=limits[0], max_size=limits[1]).preprocess
    op, sides = Builder("sizes"), [ir.val(name, ir.DataType.INT64, ["n"]) for name in "hw"]
    outputs = [side.value for side in sizes.resized_size(recipe, *map(op.tensor, sides))]
    graph = ir.Graph(sides, outputs, nodes=op.nodes, opset_imports={"": 18}, name="sizes")
    stock = session(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    # Only simple ratios put a side on the border between two sizes, where the last bit decides.
    ratios = [(1, 1), (1, 2), (3, 4), (9, 16), (1, 6), (3, 14), (33, 64), (129, 128), (2 * limits[0], 1601)]
    photos = [(a * k, b * k) for a, b in ratios for k in range(1, min(32_768 // max(a, b), 1500))]
    photos += np.random.default_rng(0).integers(600, 32_769, (2000, 2)).tolist()
    photos = np.array([*photos, *(size[::-1] for size in photos)])
    actual = np.stack(stock.run(None, {"h": photos[:, 0].copy(), "w": photos[:, 1].copy()}), axis=1)
    np.testing.assert_array_equal(actual, [resized_size(recipe, size) for size in photos.tolist()])


@pytest.mark.parametrize("recipe", [{}, {"fixed_size": (50, 70)}, {"size_divisible": 1}])
def test_photos_are_prepared_as_torchvision_prepares_them(tmp_path, recipe):
    spec = detector_spec(**recipe)
    prepare = network_inputs(spec, tmp_path)
    for size in [*PHOTO_SIZES, (600, 4100)]:
        photos = noise(*size), noise(*size)[::-1].copy()
        expected, _ = transform_of(spec.preprocess)([torch.from_numpy(one).permute(2, 0, 1) / 255 for one in photos])
        images, image_sizes = prepare(*photos)
        assert list(map(tuple, image_sizes.tolist())) == expected.image_sizes
        np.testing.assert_allclose(images, expected.tensors, rtol=0, atol=ROUNDING)


@pytest.mark.parametrize("recipe", [{}, {"fixed_size": (50, 70)}, {"min_size": 0}, {"min_size": 800, "max_size": 1333}])
def test_pillows_resize_is_matched_bit_for_bit(tmp_path, recipe):
    spec = detector_spec("detectron2", **recipe)
    prepare, mean, std = network_inputs(spec, tmp_path), *np.float32([spec.preprocess.mean, spec.preprocess.std])
    for size in [(2160, 3840), (2400, 1080)] if recipe.get("max_size") else [*PHOTO_SIZES, (1500, 2000)]:
        photos = [noise(*size), noise(*size)[::-1]][: 1 if max(size) > 1000 else 2]
        images, image_sizes = prepare(*photos)
        height, width = resized_size(spec.preprocess, size)
        assert image_sizes.tolist() == [[height, width]] * len(photos)
        for image, photo in zip(images, photos, strict=True):
            resized = np.asarray(Image.fromarray(photo).resize((width, height), Image.BILINEAR))
            padding = (0, -height % 32), (0, -width % 32), (0, 0)
            np.testing.assert_array_equal(image.transpose(1, 2, 0), np.pad((resized[..., ::-1] - mean) / std, padding))


@pytest.mark.parametrize("limits", [(96, 160), (800, 1333)])
def test_opencvs_resize_is_matched_bit_for_bit(tmp_path, limits):
    spec = detector_spec("mmdetection", min_size=limits[0], max_size=limits[1], mean=[0], std=[1], channels=3)
    prepare = network_inputs(spec, tmp_path)
    for size in [(2160, 3840), (427, 640), (30, 9000), (9, 12)] if limits[0] == 800 else [*PHOTO_SIZES, (1500, 2000)]:
        [image], [(height, width)] = prepare(noise(*size))
        expected = cv2.resize(noise(*size), (width, height), interpolation=cv2.INTER_LINEAR)
        np.testing.assert_array_equal(image[:, :height, :width].transpose(1, 2, 0), expected)


@pytest.mark.parametrize(
    "recipe",
    [
        {"pad_size": (160, 150), "pad_value": -1.5},
        {"canvas": {"size": (100, 130), "divisor": 4, "colour": (114, 0, 7)}, "pad_value": 2},
        {"mean": [100], "std": [50]},
        {"mean": [1, 2, 3, 4, 5], "std": [50]},
    ],
)
@pytest.mark.parametrize("dialect", DIALECTS[:3])
def test_padding_and_other_channels_are_as_on_the_host(tmp_path, dialect, recipe):
    spec = detector_spec(dialect, **recipe)
    prepare = network_inputs(spec, tmp_path)
    for size in [(97, 61), (301, 777)]:
        photos = [
            noise(*size, channels=spec.preprocess.channels),
            255 - noise(*size, channels=spec.preprocess.channels),
        ]
        images, image_sizes = prepare(*photos)
        [batch] = runtime.preprocess(spec, photos)
        np.testing.assert_array_equal(image_sizes, batch.inputs["image_sizes"])
        np.testing.assert_allclose(images, batch.inputs["images"], rtol=0, atol=ROUNDING)


@pytest.mark.parametrize("recipe", [{"raw_values": True}, {"mean": [1, 2, 3, 4], "std": [1]}])
def test_pixels_that_the_graph_cannot_take_are_refused(tmp_path, recipe):
    with pytest.raises(InputError, match="Drop --end-to-end"):
        end_to_end_toy(tmp_path / "toy.onnx", detector_spec("detectron2", **recipe))


def test_beside_an_older_pillow_the_width_always_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(resizing, "_pillow_may_start_with_the_height", lambda: False)
    spec = detector_spec("detectron2", mean=[0, 0, 0], std=[1, 1, 1], channel_order="RGB", size_divisible=1)
    [image], _ = network_inputs(spec, tmp_path)(noise(900, 200))
    expected = Image.fromarray(noise(900, 200)).resize((36, 900), Image.BILINEAR).resize((36, 160), Image.BILINEAR)
    np.testing.assert_array_equal(image.transpose(1, 2, 0), expected)


@pytest.mark.parametrize("open_session", [session, emulated_session])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_boxes_are_scaled_clipped_and_dropped_as_on_the_host(dialect, open_session):
    spec = detector_spec(dialect).replace(detections={"dialect": dialect, "num_classes": 3, "max_detections": 5})
    boxes = [[1, 2, 130, 4], [5, 5, 5, 9], [2, 2, 3, 3], [129, 3, 140, 8], [0, 0, 0, 0]]
    outputs = {
        "boxes": np.float32([boxes, [boxes[1], boxes[2], boxes[0], boxes[4], boxes[4]]]),
        "scores": np.float32([[0.9, 0.8, 0.7, 0.6, 0], [0.9, 0.8, 0.7, 0, 0]]),
        "labels": np.int32([[1, 2, 1, 2, 0], [2, 1, 2, 0, 0]]),
        "counts": np.int32([4, 3]),
        "masks": np.random.default_rng(0).random((2, 5, 4, 4), np.float32),
    }
    values = {name: ir.val(name, ir.DataType.from_numpy(one.dtype), one.shape) for name, one in outputs.items()}
    nodes = [ir.node("Constant", [], {"value": ir.tensor(outputs[name])}, outputs=[values[name]]) for name in outputs]
    inputs = [
        ir.val("images", ir.DataType.FLOAT, ["n", 3, "h", "w"]),
        ir.val("image_sizes", ir.DataType.INT32, ["n", 2]),
    ]
    graph = ir.Graph(inputs, list(values.values()), nodes=nodes, opset_imports={"": 18}, name="constant")
    model, wrapped, photos = ir.Model(graph, ir_version=10), spec.replace(end_to_end=True), [noise(201, 268)] * 2
    take_photos(model, wrapped)
    typed = onnx.shape_inference.infer_shapes(ir.to_proto(model))  # the emulation needs the type of TopK's input
    arrays = open_session(typed.SerializeToString()).run(None, {"photos": np.stack(photos)})

    results = dict(zip(outputs, arrays, strict=True))
    assert results["counts"].tolist() == ([2, 2] if dialect == "detectron2" else [4, 3])
    assert not any(results[name][1, results["counts"][1] :].any() for name in ("boxes", "scores", "labels"))
    actual = runtime.postprocess(wrapped, *runtime.preprocess(wrapped, photos), results)
    for one, other in zip(actual, runtime.postprocess(spec, *runtime.preprocess(spec, photos), outputs), strict=True):
        for part in ("boxes", "scores", "labels", "box_masks"):
            np.testing.assert_array_equal(getattr(one, part), getattr(other, part))


def test_a_size_that_the_network_is_wrong_for_is_refused_even_by_a_stock_runtime(tmp_path):
    spec = detector_spec().replace(valid_sizes={"smallest": [64, 64], "largest": [128, 160]})
    path = end_to_end_toy(tmp_path / "toy.onnx", spec)
    with runtime.load(path) as model:
        assert len(model.detect([noise(48, 64)])[0]) == 1
        for photo in (noise(10, 150), noise(80, 48)):
            with pytest.raises(Exception, match="right only for sizes from 64x64 to 128x160"):
                session(path).run(None, {"photos": photo[None]})
            with pytest.raises(InputError, match="from 64x64 to 128x160"):
                model.infer({"photos": photo[None]})


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_added_nodes_suit_tensorrt(tmp_path, dialect):
    model = onnx.shape_inference.infer_shapes(onnx.load(end_to_end_toy(tmp_path / "toy.onnx", detector_spec(dialect))))
    assert [node.op_type for node in model.graph.node if "photos" in node.input] == ["Cast"]
    types = {value.type.tensor_type.elem_type for value in model.graph.value_info}
    assert onnx.TensorProto.INT64 in types and not types & {onnx.TensorProto.DOUBLE, onnx.TensorProto.UINT8}
    assert not {node.op_type for node in model.graph.node} & {"Loop", "If", "NonZero"}


@pytest.mark.parametrize("size", [(240, 320), (333, 250), (9, 12), (2160, 3840)])
def test_stock_onnx_runtime_returns_torchvisions_boxes_from_pixels_alone(size):
    stock, photo = session(exported_seeded(end_to_end=True)), seeded.photo(*size)
    assert json.loads(stock.get_modelmeta().custom_metadata_map[METADATA_KEY])["end_to_end"]
    boxes, scores, labels, [count], _ = stock.run(None, {"photos": photo[None]})
    model = seeded.mask_rcnn()
    model.roi_heads.mask_roi_pool = None  # pasting 4K masks is slow, and changes no box
    with torch.no_grad():
        [expected] = model([torch.from_numpy(photo).permute(2, 0, 1) / 255])
    assert count > 10 and labels[0, :count].tolist() == expected["labels"].tolist()
    np.testing.assert_allclose(boxes[0, :count], expected["boxes"], rtol=0, atol=0.1)
    np.testing.assert_allclose(scores[0, :count], expected["scores"], rtol=0, atol=1e-4)


def test_the_bodies_for_cuda_give_the_same_boxes_with_that_providers_operators():
    path = exported_seeded(end_to_end=True)
    on_cpu, on_cuda = session(path), emulated_session(serialize_for(path, "cuda"))
    for size in [(333, 250), (3, 2), (9, 700)]:
        feeds = {"photos": np.stack([seeded.photo(*size, seed) for seed in range(2)])}
        expected = on_cpu.run(None, feeds)
        assert expected[3].all()
        for actual, wanted in zip(on_cuda.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=0.01)


def test_the_runtime_gives_the_same_detections_from_either_kind_of_file():
    photos = [*seeded.photos(3), seeded.photo(seed=7)]
    with runtime.load(exported_seeded(end_to_end=True), threads=1) as model:
        assert [batch.positions for batch in model.preprocess(photos)] == [(0, 3), (1,), (2,)]
        actual = model.detect(photos, batch_size=2)
    with runtime.load(exported_seeded(), threads=1) as model:
        expected = model.detect(photos)
    for one, other in zip(actual, expected, strict=True):
        assert len(one) > 10 and one.labels.tolist() == other.labels.tolist()
        np.testing.assert_allclose(one.boxes, other.boxes, rtol=0, atol=0.01)
        np.testing.assert_allclose(one.box_masks, other.box_masks, rtol=0, atol=1e-3)
