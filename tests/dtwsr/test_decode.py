"""Image files decode to the samples that a viewer shows."""

import io
import struct
import sys

import numpy as np
import pillow_heif
import pytest
import pyvips
from PIL import Image, ImageCms, ImageOps

from dtwsr_core.formats.decode import decode_image
from dtwsr_core.imaging.image_io import read_rgb, to_pillow, to_uint8
from support.dtwsr import load_test_image
from support.image_files import build_png_16_bit, build_tiff, pack_png_chunk

IMAGE = to_pillow(to_uint8(load_test_image(20, 28)[0]))


def encode(image, format_name, **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def make_samples(channels, bits, size=(5, 7)):
    return np.random.default_rng(0).integers(2**bits, size=(*size, channels))


@pytest.fixture
def decode(tmp_path):
    def write_and_decode(data, name="image"):
        (tmp_path / name).write_bytes(data)
        return decode_image(tmp_path / name)

    return write_and_decode


@pytest.mark.parametrize(
    ("mode", "format_name", "displayed_mode"),
    [
        ("P", "GIF", "RGB"),
        ("1", "PNG", "L"),
        ("LA", "PNG", "LA"),
        ("CMYK", "TIFF", "RGB"),
        ("RGBA", "TGA", "RGBA"),
        ("P", "BMP", "RGB"),
        ("RGB", "PPM", "RGB"),
    ],
)
def test_modes_and_formats(decode, mode, format_name, displayed_mode):
    image = IMAGE.convert(mode)
    expected = np.atleast_3d(image.convert(displayed_mode))
    assert np.array_equal(decode(encode(image, format_name)).samples, expected)


@pytest.mark.parametrize("format_name", ["PNG", "GIF"])
def test_palette_transparency(decode, format_name):
    palette = IMAGE.quantize(8)
    samples = decode(encode(palette, format_name, transparency=0)).samples
    assert np.array_equal(samples[..., 3] == 0, np.array(palette) == 0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_is_applied_once(decode, format_name, orientation):
    if f".{format_name.lower()}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow cannot write {format_name}")
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = IMAGE.copy()
    expected.info["exif"] = exif.tobytes()
    data = encode(
        IMAGE,
        format_name,
        exif=exif.tobytes(),
        lossless=True,
        **({} if format_name == "TIFF" else {"quality": 100, "subsampling": "4:4:4"}),
    )
    difference = decode(data).samples - np.array(ImageOps.exif_transpose(expected), int)
    assert np.abs(difference).max() <= 4


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_and_tiff_are_exact(decode, channels):
    samples = make_samples(channels, 16)
    extra_tags = {338: 2} if channels in (2, 4) else {}
    for data in build_png_16_bit(samples), build_tiff((samples, 16, extra_tags)):
        assert np.array_equal(decode(data).samples, samples)


@pytest.mark.parametrize(("channels", "bits"), [(1, 10), (1, 12), (3, 12), (3, 14), (3, 4)])
def test_packed_tiff_samples_span_the_full_range(decode, channels, bits):
    samples = make_samples(channels, bits)
    decoded = decode(build_tiff((samples, bits, {}))).samples
    np.testing.assert_allclose(decoded / 65535, samples / (2**bits - 1), atol=2e-5)


@pytest.mark.parametrize("bits", [1, 4, 8, 12, 16])
def test_white_is_zero_tiff(decode, bits):
    samples = make_samples(1, bits)
    decoded = decode(build_tiff((samples, bits, {262: 0}))).samples
    expected = 1 - samples / (2**bits - 1)
    np.testing.assert_allclose(decoded / np.iinfo(decoded.dtype).max, expected, atol=2e-5)


@pytest.mark.parametrize(("bits", "photometric", "fill"), [(16, 0, b"\0"), (12, 1, b"\xff")])
def test_training_reads_deep_gray_tiff_white_as_white(tmp_path, bits, photometric, fill):
    strip = fill * (8 * bits)
    tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 8, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = struct.pack("<4sI", b"II*", 8 + len(strip))
    (tmp_path / "a.tif").write_bytes(header + strip + b"\x08\0" + entries + bytes(4))
    assert (read_rgb(tmp_path / "a.tif") == 255).all()


@pytest.mark.parametrize("thumbnail_tags", [{254: 1}, {}])
@pytest.mark.parametrize("order", [1, -1])
def test_tiff_thumbnail_is_not_a_page(decode, thumbnail_tags, order):
    samples = make_samples(3, 8, (16, 20))
    pages = [(samples, 8, {}), (samples[::4, ::4], 8, thumbnail_tags)]
    assert np.array_equal(decode(build_tiff(*pages[::order])).samples, samples)


def test_unspecified_tiff_extra_sample_is_not_alpha(decode):
    samples = make_samples(4, 8)
    assert np.array_equal(decode(build_tiff((samples, 8, {338: 0}))).samples, samples[..., :3])


def test_lab_tiff_becomes_srgb_without_its_profile(decode):
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = ImageCms.profileToProfile(IMAGE, *profiles, outputMode="LAB")
    samples, metadata = decode(encode(lab, "TIFF"))
    assert np.abs(samples - np.array(IMAGE, int)).max() <= 4
    assert not metadata.icc_profile


@pytest.mark.parametrize("suffix", [".tif", ".jpg"])
def test_cmyk_is_converted_through_its_profile(decode, suffix):
    color = np.full((8, 8, 3), (180, 120, 90), np.uint8)
    cmyk = pyvips.Image.new_from_array(color, interpretation="srgb").icc_transform("cmyk")
    samples, metadata = decode(cmyk.write_to_buffer(suffix))
    assert np.abs(samples - color.astype(int)).max() <= 6
    assert not metadata.icc_profile


def test_10_bit_avif_and_heic_keep_their_depth(decode):
    ramp = np.linspace(0, 65535, 512).astype(np.uint16)[None, :, None].repeat(16, 0).repeat(3, 2)
    image = pyvips.Image.new_from_array(ramp, interpretation="rgb16")
    heic = io.BytesIO()
    pillow_heif.encode("RGB;16", (512, 16), ramp.tobytes(), heic, quality=-1)
    for data in image.write_to_buffer(".avif", bitdepth=10, lossless=True), heic.getvalue():
        samples = decode(data).samples
        assert np.abs(samples - ramp.astype(int)).max() <= 128
        assert samples.max() == 65535


def test_heic_without_its_decoder_names_the_extra(decode, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"pip install .*\[heic\]"):
        decode(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize(
    "exif", [b"junk", b"MM\0*\0\0\0\x08\xff\xff", b"II*\0\x08\0\0\0\0\0\x08\0\0\0"]
)
def test_damaged_exif_is_ignored(decode, exif):
    assert np.array_equal(decode(encode(IMAGE, "PNG", exif=exif)).samples, IMAGE)


ANIMATION = {"save_all": True, "append_images": [IMAGE.rotate(9)]}
PNG = encode(IMAGE, "PNG")
HUGE_HEADER = pack_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0))
BAD_FILES = {
    "empty.png": (b"", "empty"),
    "text.png": (b"<html>", "format or variant is not supported"),
    "truncated.png": (PNG[:-200], "cannot decode"),
    "truncated.jpg": (encode(IMAGE, "JPEG", quality=100)[:-100], "premature end"),
    "huge.png": (PNG[:8] + HUGE_HEADER + PNG[33:], "20000x20000 exceeds"),
    "animation.png": (encode(IMAGE, "PNG", **ANIMATION), "animation"),
    "animation.gif": (encode(IMAGE, "GIF", **ANIMATION), "animation"),
    "animation.webp": (encode(IMAGE, "WEBP", **ANIMATION), "animation"),
    "pages.tif": (encode(IMAGE, "TIFF", **ANIMATION), "2 pages"),
    "signed.tif": (build_tiff((make_samples(1, 16), 16, {339: 2})), "signed samples"),
    "deep.ppm": (b"P6 1 1 65535 " + bytes(6), "only at 8 bits"),
    "camera.NEF": (encode(IMAGE, "TIFF"), "camera raw"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_unreadable_file_gets_a_message_with_the_cause(decode, name):
    data, message = BAD_FILES[name]
    with pytest.raises(ValueError, match=message):
        decode(data, name)
