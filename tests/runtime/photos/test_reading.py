import errno
import io
import struct

import numpy as np
import pytest
import tifffile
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_alpha_is_dropped_as_the_frameworks_drop_it(tmp_path, name):
    alpha = np.arange(240, dtype=np.uint8).reshape(12, 20) // 2
    Image.fromarray(np.dstack([PIXELS, alpha])).save(tmp_path / name, lossless=True, exact=True)
    np.testing.assert_array_equal(read_photo(tmp_path / name), PIXELS)
    PALETTE.save(tmp_path / "palette.png", transparency=bytes(range(200)))
    np.testing.assert_array_equal(read_photo(tmp_path / "palette.png"), PALETTE.convert("RGB"))


def test_a_colour_profile_is_ignored_as_the_frameworks_ignore_it(tmp_path):
    PICTURE.convert("CMYK").save(tmp_path / "a.tif", icc_profile=b"any profile")
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif"), PIXELS)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_with_a_piece_cut_out_is_named_as_damaged(mode, options):
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    content, middle = file.getvalue(), file.tell() // 2
    for harmless in (content, content + b"a trailer", *(content[:-2] + bytes(n) + content[-2:] for n in (20, 500))):
        np.testing.assert_array_equal(read_photo(io.BytesIO(harmless)), Image.open(file).convert("RGB"))
    for length in (4096, 200):
        with pytest.raises(InputError, match="damaged"):
            read_photo(io.BytesIO(content[:middle] + content[middle + length :]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
def test_pillow_does_not_warn_of_a_photo_within_our_limit(monkeypatch, kind):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200)  # so that these 240 pixels are as 100 million are
    assert read_photo(io.BytesIO(encoded(kind))).shape == (12, 20, 3)


@pytest.mark.parametrize("fault", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_a_fault_of_the_machine_is_not_blamed_on_the_photo(fault):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise fault

    with pytest.raises(type(fault)):
        read_photo(Failing())


def encoded(kind):
    PICTURE.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (encoded("EPS"), "not one of JPEG"),
        (encoded("JPEG")[:-100], "truncated"),
        (encoded("PNG")[:-100], "truncated"),
        (b"P5 13000 13000 255 ", "150,000,000"),
        (b"P5 30000 30000 255 ", "150,000,000"),
    ],
    ids=["empty", "postscript", "half-jpeg", "half-png", "large", "huge"],
)
def test_an_unreadable_photo_is_named(tmp_path, content, message):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.jpg: .*{message}"):
        read_photo(tmp_path / "bad.jpg")


def test_a_grey_tiff_of_a_type_that_pillow_lacks_is_read_as_rgb(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY[..., 0] / 255)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif"), GREY)


def test_a_jpeg_whose_end_was_overwritten_with_zeros_is_not_taken_for_padded():
    Image.fromarray(np.tile(PIXELS, (20, 16, 1))).save(file := io.BytesIO(), "JPEG")
    with pytest.raises(InputError, match="damaged"):
        read_photo(io.BytesIO(file.getvalue()[:-4000] + bytes(40_000) + b"\xff\xd9"))
