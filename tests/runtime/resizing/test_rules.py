import numpy as np
import pytest
import torch
from PIL import Image

from rpnkit.runtime.resizing import pillow_rule, torch_rule
from tests.runtime.test_processing import fourfold, noise

# Simple ratios put many sums exactly halfway between two grey levels.
USUAL = [((1080, 1920), (750, 1333)), ((480, 640), (800, 1067)), ((600, 800), (100, 200)), ((900, 1000), (9, 10))]
ODD = [((1, 1), (5, 3)), ((900, 200), (160, 36)), ((3, 4000), (1, 20)), ((40, 50), (40, 7)), ((301, 2), (300, 2))]
RANDOM = np.random.default_rng(0).integers(1, 150, (150, 2, 2)).tolist()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_pillows_resize_is_matched_bit_for_bit(channels):
    for old, (height, width) in [*ODD, *RANDOM, *(USUAL if channels == 3 else [])]:
        for photo in (noise(*old, channels=channels), np.where(noise(*old, channels=channels) > 40, np.uint8(255), 0)):
            image = Image.fromarray(photo[..., 0] if channels == 1 else photo)
            expected = np.atleast_3d(image.resize((width, height), Image.BILINEAR))
            np.testing.assert_array_equal(pillow_rule.resize(photo, height, width), expected)


@pytest.mark.parametrize("small_photo", [0, np.inf], ids=["compiled-loop", "opencv"])
@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 3), (np.uint16, 1), (np.float32, 7)])
def test_torchs_resize_is_matched_to_a_thousandth_of_a_grey_level(dtype, channels, small_photo, monkeypatch):
    monkeypatch.setattr(torch_rule, "_SMALL_PHOTO", small_photo)
    unchanged = [torch_rule.Channel(source, 1, 0) for source in range(channels)]
    for old, new in [*ODD, *RANDOM, ((70, 9), (70, 9))]:
        photo, actual = noise(*old, channels=channels).astype(dtype), np.full((channels, *new), np.nan, np.float32)
        torch_rule.interpolate(photo, actual, unchanged)
        planes = fourfold(torch.from_numpy(photo.astype(np.float32)).permute(2, 0, 1))
        expected = torch.nn.functional.interpolate(planes[None], new, mode="bilinear")[0, :channels]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def test_a_view_is_resized_as_its_copy_is_and_stays_writable(monkeypatch):
    monkeypatch.setattr(torch_rule, "_SMALL_PHOTO", 0)
    frame = noise(90, 120)
    channels = [torch_rule.Channel(2 - source, 0.5, source) for source in range(3)]
    for view in (frame, frame[::-1, ::2, ::-1], frame[10:70, 5:100], np.asfortranarray(frame)):
        actual, expected = np.empty((2, 3, 40, 30), np.float32)
        torch_rule.interpolate(view, actual, channels)
        torch_rule.interpolate(view.copy(), expected, channels)
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(pillow_rule.resize(view, 50, 30), pillow_rule.resize(view.copy(), 50, 30))
        assert view.flags.writeable
