import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from rpnkit.errors import InputError
from rpnkit.runtime.photos import find_photos, read_photo

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)
GREY = PIXELS[..., [0, 0, 0]]
PALETTE = PICTURE.quantize()
SIXTEEN = PIXELS[..., 0].astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *((name, PICTURE, PIXELS) for name in ("a.png", "a.bmp", "a.tif", "a.webp", "a.ppm", "café 1.PNG")),
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY),
        ("grey-alpha.png", Image.fromarray(GREY[..., 0]).convert("LA"), GREY),
        ("palette.png", PALETTE, np.array(PALETTE.convert("RGB"))),
        ("bilevel.tif", Image.fromarray(GREY[..., 0] > 127), (GREY > 127) * 255),
        ("opaque.png", PICTURE.convert("RGBA"), PIXELS),
        ("cmyk.tif", PICTURE.convert("CMYK"), PIXELS),
        *((name, Image.fromarray(SIXTEEN), GREY) for name in ("16.png", "16.tif", "16.pgm")),
        ("16-big-endian.tif", Image.fromarray(SIXTEEN.astype(">u2")), GREY),
        ("float.tif", Image.fromarray(GREY[..., 0] / np.float32(255)), GREY),
    ],
)
def test_each_kind_of_file_gives_the_plain_picture(tmp_path, name, image, expected):
    image.save(tmp_path / name, lossless=True)
    [photo] = find_photos([tmp_path])
    pixels = read_photo(photo.path)
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, expected)


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(read_photo(tmp_path / "a.jpg")[8, 8], (200, 40, 90), atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    exif, tagged, plain = Image.Exif(), io.BytesIO(), io.BytesIO()
    exif[0x0112] = orientation
    PICTURE.save(tagged, kind, exif=exif)
    PICTURE.save(plain, kind)
    stored = Image.fromarray(read_photo(plain))
    stored.info["exif"] = exif.tobytes()
    np.testing.assert_array_equal(read_photo(tagged), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_faulty_exif_tags_do_not_lose_a_photo(kind):
    resolution_as_text = struct.pack("<4sIH HHII HHI4s I", b"II*", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)
    for exif, shape in ((resolution_as_text, (20, 12, 3)), (b"not tags", (12, 20, 3))):
        PICTURE.save(file := io.BytesIO(), kind, exif=b"Exif\0\0" + exif)
        assert read_photo(file).shape == shape


def test_what_is_transparent_is_white(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 0, 51], [1, 2, 3, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert read_photo(tmp_path / "a.png").tolist() == [[[255] * 3, [204] * 3, [1, 2, 3]]]


def encoded(kind):
    PICTURE.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (encoded("EPS"), "not one of JPEG"),
        (encoded("JPEG")[:-100], "truncated"),
        (encoded("PNG")[:-100], "truncated"),
        (b"P5 13000 13000 255 ", "150,000,000"),
        (b"P5 30000 30000 255 ", "exceeds limit"),
    ],
    ids=["empty", "postscript", "half-jpeg", "half-png", "large", "huge"],
)
def test_an_unreadable_photo_is_named(tmp_path, content, message):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.jpg: .*{message}"):
        read_photo(tmp_path / "bad.jpg")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_folders_are_searched_and_litter_is_skipped(tmp_path):
    touch(tmp_path, "b.JPG", "b.png", "in side/a.jpg", "Thumbs.db", ".DS_Store", "._b.JPG", "notes.txt", ".cache/c.jpg")
    (tmp_path / "in side/loop").symlink_to(tmp_path)
    found = find_photos([tmp_path, tmp_path / "b.png", tmp_path / "Thumbs.db"])
    assert [photo.name for photo in found] == ["b.JPG", "b.png", "in side/a.jpg"]


def test_photos_of_one_name_in_two_folders_are_told_apart(tmp_path):
    touch(tmp_path, "day/1.jpg", "night/1.jpg")
    found = find_photos([tmp_path / "day", tmp_path / "night/1.jpg"])
    assert [photo.name for photo in found] == ["day/1.jpg", "night/1.jpg"]


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), ("", "no photos")])
def test_nothing_to_read_is_an_error(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        find_photos([tmp_path / name])
