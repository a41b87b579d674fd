import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from rpnkit.errors import InputError
from rpnkit.runtime.photos import read_photo

COLOUR = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
both_kinds = pytest.mark.parametrize("pixels", [COLOUR[..., 0], COLOUR], ids=["grey", "colour"])


def deepened(pixels, white):
    return np.rint(pixels * (white / 255)).astype(np.uint16)


def assert_reads_as(content, pixels, bit_depth=None):
    np.testing.assert_array_equal(read_photo(io.BytesIO(content), bit_depth), Image.fromarray(pixels).convert("RGB"))


def png(values, **chunks):
    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}.items():
        content += struct.pack(">I", len(body)) + name.encode() + body
        content += struct.pack(">I", zlib.crc32(name.encode() + body))
    return content


def tiff(values, tags=(), bits=16):
    """One uncompressed strip. Each tag is a single SHORT."""
    height, width, channels = np.atleast_3d(values).shape
    all_bits = np.unpackbits(values.astype(">u2").view(np.uint8)).reshape(-1, 16)
    data = values.astype("<u2").tobytes() if bits == 16 else np.packbits(all_bits[:, 16 - bits :]).tobytes()
    entries = {256: width, 257: height, 258: bits, 259: 1, 262: min(channels, 2), 273: 8, 277: channels}
    entries |= {278: height, 279: len(data), **dict(tags)}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(entries.items()))
    return struct.pack("<4sI", b"II*", 8 + len(data)) + data + struct.pack("<H", len(entries)) + directory + bytes(4)


def pnm(values, white=65535):
    return b"P%d %d %d %d\n" % (values.ndim + 3, *values.shape[1::-1], white) + values.astype(">u2").tobytes()


def jpeg2000(values, bits=16):
    """OpenCV writes only 16 bits. Samples are stored less half their range, so a shift and the header give fewer."""
    shifted = (values + np.uint16(2**15 - 2 ** (bits - 1)))[..., :: -1 if values.ndim == 3 else 1]
    content = bytearray(cv2.imencode(".jp2", shifted, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1])
    content[content.index(b"ihdr") + 14] = bits - 1
    for channel in range(np.atleast_3d(values).shape[2]):
        content[content.index(b"\xff\x4f\xff\x51") + 42 + 3 * channel] = bits - 1
    return bytes(content)


@both_kinds
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_the_depth_that_a_file_states_is_used(pixels, bits):
    values, significant = deepened(pixels, 2**bits - 1), bytes([bits] * np.atleast_3d(pixels).shape[2])
    assert_reads_as(png(values, sBIT=significant), pixels)
    assert_reads_as(png(deepened(pixels, 65535), sBIT=significant), pixels)  # scaled up, as the standard has it
    assert_reads_as(tiff(values, {281: 2**bits - 1}), pixels)
    if values.ndim == 2:
        assert_reads_as(tiff(values, {341: 2**bits - 1}), pixels)
    assert_reads_as(pnm(values, 2**bits - 1), pixels)
    assert_reads_as(jpeg2000(values, bits), pixels)


def test_packed_samples_any_maxval_and_a_negative_are_read():
    grey = COLOUR[..., 0]
    assert_reads_as(tiff(deepened(grey, 4095), bits=12), grey)
    assert_reads_as(pnm(deepened(grey, 1000), 1000), grey)
    assert_reads_as(b"P2 2 1 1000 0 1000\n", np.array([[0, 255]], np.uint8))
    assert_reads_as(tiff(deepened(grey, 65535), {262: 0}), 255 - grey)


@both_kinds
@pytest.mark.parametrize("encode", [png, tiff, pnm, jpeg2000])
def test_a_dark_file_that_states_no_depth_needs_one_from_the_user(pixels, encode):
    assert_reads_as(encode(deepened(pixels, 65535)), pixels)
    assert_reads_as(encode(deepened(pixels, 0)), 0 * pixels)
    content = encode(deepened(pixels, 4095))
    assert_reads_as(content, pixels, bit_depth=12)
    assert read_photo(io.BytesIO(content), bit_depth=16).max() == 4095 >> 8
    for bit_depth in (None, 10):
        with pytest.raises(InputError, match="--bit-depth"):
            read_photo(io.BytesIO(content), bit_depth)


@pytest.mark.parametrize("largest", [65535, 3000])
def test_a_default_or_a_statistic_in_a_tiff_is_no_depth(largest):
    with pytest.raises(InputError, match="--bit-depth"):
        read_photo(io.BytesIO(tiff(deepened(COLOUR, 3000), {281: largest})))


def test_a_tiff_of_separate_planes_is_read_at_any_depth():
    planes = deepened(COLOUR, 65535).transpose(2, 0, 1)
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 48, 257: 40, 258: (16,) * 3, 259: 1, 262: 2, 277: 3, 278: 40, 284: 2})
    tags.update({273: tuple(n * planes[0].nbytes for n in range(3)), 279: (planes[0].nbytes,) * 3})
    file = io.BytesIO()
    tags.save(file)
    assert_reads_as(file.getvalue() + planes.astype("<u2").tobytes(), COLOUR)
    twelve_bits = deepened(COLOUR, 4095).transpose(2, 0, 1)
    assert_reads_as(file.getvalue() + twelve_bits.astype("<u2").tobytes(), COLOUR, bit_depth=12)


def test_a_bit_depth_leaves_8_bit_photos_alone_and_is_checked():
    Image.fromarray(COLOUR).save(file := io.BytesIO(), "PNG")
    assert_reads_as(file.getvalue(), COLOUR, bit_depth=12)
    with pytest.raises(InputError, match="from 1 to 16"):
        read_photo(file, 17)


@both_kinds
def test_the_alpha_of_a_deep_photo_is_dropped(pixels):
    values = np.dstack([deepened(pixels, 4095), np.full(pixels.shape[:2], 65535, np.uint16)])
    assert_reads_as(png(values, sBIT=bytes([12] * (values.shape[2] - 1) + [16])), pixels)


@both_kinds
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_photo_is_turned_as_any_other(pixels, orientation):
    exif, values = Image.Exif(), deepened(pixels, 65535)
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", exif=exif)
    assert_reads_as(png(values, eXIf=exif.tobytes()[6:]), read_photo(file))
    assert_reads_as(tiff(values, {0x0112: orientation}), read_photo(file))


@both_kinds
@pytest.mark.parametrize("encode", [png, pnm])
def test_half_a_deep_photo_is_refused(pixels, encode):
    with pytest.raises(InputError, match="truncated"):
        read_photo(io.BytesIO(encode(deepened(pixels, 65535))[:2000]))
