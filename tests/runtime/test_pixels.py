"""Other pixels than 8-bit RGB, from arrays and from files."""

import io
import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from rpnkit.errors import InputError
from rpnkit.runtime import preprocess
from rpnkit.runtime.photos import read_photo
from rpnkit.runtime.pixels import framework_pixels
from rpnkit.spec import PreprocessSpec
from tests.cli.running import rpnkit
from tests.runtime.specs import RECIPES, detector_spec, toy_detector
from tests.runtime.test_processing import ROUNDING, noise, transform_of


def spec_for(channels, dialect="torchvision", **recipe):
    return detector_spec(dialect, mean=np.linspace(0.4, 0.5, channels).tolist(), std=[0.225], **recipe)


def deep(channels, white=65535):
    return np.random.default_rng(0).integers(0, white + 1, (40, 52, channels), np.uint16)


def images(spec, photo):
    return preprocess(spec, [photo])[0].inputs["images"]


def assert_prepared_as(spec, photo, floats):
    expected, _ = transform_of(spec.preprocess)([torch.from_numpy(np.float32(floats)).permute(2, 0, 1)])
    np.testing.assert_allclose(images(spec, photo), expected.tensors, rtol=0, atol=ROUNDING)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return io.BytesIO(file.getvalue())


def png(values):
    in_bgr = values[..., [2, 1, 0, 3][: values.shape[2]]] if values.shape[2] > 1 else values
    return io.BytesIO(cv2.imencode(".png", in_bgr)[1])


@pytest.mark.parametrize("size", [(40, 52), (96, 128), (200, 333)])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6])
def test_any_channels_and_type_are_prepared_as_torchvision_prepares_them(channels, size):
    spec, shares = spec_for(channels), np.random.default_rng(0).random((*size, channels))
    for white, dtype in ((255, np.uint8), (65535, np.uint16), (65535, ">u2"), (1, np.float16), (1, np.float64)):
        photo = (shares * white).astype(dtype)
        assert_prepared_as(spec, photo, photo / white)
        np.testing.assert_allclose(framework_pixels(spec.preprocess, photo), photo / white, rtol=2e-7)


def test_a_grey_photo_needs_no_axis_of_channels():
    grey = noise(40, 52, channels=1)
    np.testing.assert_array_equal(images(spec_for(1), grey[..., 0]), images(spec_for(1), grey))
    with pytest.raises(InputError, match=r"must be \[H, W, 1\]"):
        images(spec_for(1), noise(40, 52))


def test_one_value_stands_for_every_channel():
    recipe = RECIPES["torchvision"] | {"min_size": 1, "max_size": 1, "mean": [0.5]}
    assert PreprocessSpec(**recipe).mean == (0.5, 0.5, 0.5)
    assert PreprocessSpec(**recipe | {"std": [1]}).channels == 1
    with pytest.raises(InputError, match="std has 3 values, but there are 4 channels"):
        PreprocessSpec.from_dict(recipe | {"channels": 4})


@pytest.mark.parametrize("dialect", ["detectron2", "mmdetection"])
def test_a_framework_that_resizes_bytes_gets_bytes_unless_the_model_takes_raw_values(dialect):
    spec, photo = detector_spec(dialect), noise(200, 333)
    np.testing.assert_array_equal(images(spec, photo * np.uint16(257)), images(spec, photo))
    np.testing.assert_array_equal(read_photo(png(photo * np.uint16(257)), spec=spec), photo)
    as_opencv_reads_it = cv2.imdecode(np.frombuffer(png(deep(3)).read(), np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    np.testing.assert_array_equal(read_photo(png(deep(3)), spec=spec), as_opencv_reads_it)
    raw = detector_spec(dialect, raw_values=True, min_size=0, mean=[1000], std=[500])
    values = deep(1, 4095)
    np.testing.assert_array_equal(read_photo(png(values), spec=raw), values)
    np.testing.assert_allclose(images(raw, values)[0, 0, :40, :52], values[..., 0] / 500 - 2, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("dialect", "photo", "message"),
    [
        ("torchvision", deep(3, 4095), "reaches only 4,095"),
        ("torchvision", noise(8, 8) * 1.0, "takes floats from 0 to 1\\."),
        ("detectron2", noise(8, 8) / 255, "takes floats from 0 to 255"),
        ("torchvision", np.full((8, 8, 3), np.nan), "NaN"),
    ],
)
def test_values_in_a_doubtful_range_are_refused(dialect, photo, message):
    with pytest.raises(InputError, match=message):
        images(detector_spec(dialect), photo)


def test_a_model_that_does_no_normalising_takes_any_floats():
    spec = detector_spec(min_size=0, mean=[0], std=[1], channels=3, size_divisible=1)
    photo = np.random.default_rng(0).normal(0, 100, (40, 52, 3)).astype(np.float32)
    for given in (photo, read_photo(tiff(photo, photometric="rgb"), spec=spec)):
        np.testing.assert_array_equal(images(spec, given)[0], photo.transpose(2, 0, 1))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_keeps_its_channels_and_its_depth(channels):
    spec, photo = spec_for(channels), noise(40, 52, channels=channels)
    np.testing.assert_array_equal(read_photo(png(photo), spec=spec), photo)
    assert_prepared_as(spec, read_photo(png(deep(channels)), spec=spec), deep(channels) / 65535)
    assert_prepared_as(spec, read_photo(png(deep(channels, 4095)), 12, spec=spec), deep(channels, 4095) / 4095)


@pytest.mark.parametrize("channels", [2, 3, 4, 6])
def test_a_tiff_keeps_its_bands_in_any_layout(channels):
    spec, grey = spec_for(channels), {"photometric": "minisblack"}
    for values, white in ((noise(40, 52, channels=channels), 255), (deep(channels), 65535), (deep(channels) / 7e4, 1)):
        planes = values.transpose(2, 0, 1)
        files = [tiff(values, planarconfig="contig", **grey), tiff(planes, planarconfig="separate", **grey)]
        if channels != 3:  # three pages are three photos, of which the first is read
            files += [tiff(planes, **grey), tiff(values, **grey)]
        for file in files:
            assert_prepared_as(spec, read_photo(file, spec=spec), values / white)


def test_colour_turns_grey_as_in_pillow_but_a_missing_channel_is_not_made_up():
    photo = noise(40, 52)
    grey = np.asarray(Image.fromarray(photo).convert("L"))[..., None]
    np.testing.assert_array_equal(read_photo(png(photo), spec=spec_for(1)), grey)
    np.testing.assert_allclose(read_photo(png(photo * np.uint16(257)), spec=spec_for(1)) * 255, grey, atol=0.51)
    for file in (png(photo), png(deep(3)), tiff(photo)):
        with pytest.raises(InputError, match=r"has 3 channel\(s\), but the model takes 4"):
            read_photo(file, spec=spec_for(4))


def test_run_takes_and_draws_a_photo_of_six_bands(tmp_path):
    path = toy_detector(tmp_path / "toy.onnx", spec_for(6))
    tifffile.imwrite(tmp_path / "1.tif", deep(6), photometric="minisblack", planarconfig="contig")
    assert (
        rpnkit("run", path, tmp_path / "1.tif", "-o", tmp_path / "out.json", "--draw", tmp_path / "drawn").status == 0
    )
    [row] = json.loads((tmp_path / "out.json").read_text())
    assert row["score"] == pytest.approx(1 / (1 + np.exp(-images(spec_for(6), deep(6)).mean())), abs=1e-5)
    assert read_photo(tmp_path / "drawn/1.tif.jpg").shape == (40, 52, 3)
