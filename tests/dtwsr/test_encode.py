"""`dtwsr upscale` keeps a file's depth, color space and metadata in each output format."""

import io
import json
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import pyvips
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from dtwsr_core.formats.decode import decode_image
from dtwsr_core.formats.png_chunks import HEADER_BYTES
from support.image_files import build_png_16_bit, pack_png_chunk, run_upscale

SUFFIXES = ["png", "jpg", "webp", "tif"]
COLOR = 55, 140, 90
IMAGE = Image.new("RGB", (12, 8), COLOR)
GENERATION_TEXT = {
    "prompt": '{"3": {"inputs": {"text": "caf\\u00e9"}}}',
    "workflow": '{"title": "日本 <é> & (a, b)"}',
    "parameters": "café, 猫\nSteps: 20, Sampler: Euler",
}
Base, IFD = ExifTags.Base, ExifTags.IFD


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def upscale_file(source, suffix, *arguments):
    target = Path(f"{Path(source).stem}-large.{suffix}")
    assert run_upscale(source, "-o", target, *arguments) == 0
    return Image.open(io.BytesIO(target.read_bytes()))


def save_png(text=(), chunks=(), image=IMAGE, **options):
    info = PngInfo()
    for key, value in dict(text).items():
        info.add_text(key, value, zip=key == "parameters")
    image.save("a.png", pnginfo=info, **options)
    data = Path("a.png").read_bytes()
    inserted = b"".join(pack_png_chunk(*chunk) for chunk in dict(chunks).items())
    Path("a.png").write_bytes(data[:HEADER_BYTES] + inserted + data[HEADER_BYTES:])
    return "a.png"


@pytest.mark.parametrize(
    ("arguments", "path", "format_name"),
    [
        ("-o big.TIF", "big.TIF", "TIFF"),
        ("-o big.jpeg --quality 80", "big.jpeg", "JPEG"),
        ("--format webp", "upscaled/a.webp", "WEBP"),
        ("--format JPG", "upscaled/a.jpg", "JPEG"),
        ("-o v1.2", "v1.2/a.png", "PNG"),
    ],
)
def test_suffix_or_option_selects_the_format(arguments, path, format_name):
    assert run_upscale(save_png(), *arguments.split()) == 0
    with Image.open(path) as output:
        assert (output.format, output.size) == (format_name, (24, 16))
        assert np.abs(np.array(output, int) - COLOR).max() <= 1
    assert len([path for path in Path().rglob("*") if path.is_file()]) == 2


def test_png_text_is_copied_even_from_after_the_pixels():
    text = GENERATION_TEXT | {"Author": "José"}
    data = Path(save_png(text)).read_bytes()
    Path("a.png").write_bytes(data[:-12] + pack_png_chunk(b"tEXt", b"Title\0late") + data[-12:])
    assert upscale_file("a.png", "png").text.items() >= (text | {"Title": "late"}).items()


@pytest.mark.parametrize("suffix", ["jpg", "webp", "tif"])
def test_generation_text_moves_to_exif_and_back(suffix):
    exif = upscale_file(save_png(GENERATION_TEXT), suffix).getexif()
    assert exif[Base.Model] == f"prompt:{GENERATION_TEXT['prompt']}"
    assert exif[Base.Make].encode("latin-1").decode() == f"workflow:{GENERATION_TEXT['workflow']}"
    comment = exif.get_ifd(IFD.Exif)[Base.UserComment]
    assert comment == b"UNICODE\0" + GENERATION_TEXT["parameters"].encode("utf-16-be")
    assert upscale_file(f"a-large.{suffix}", "png").text.items() >= GENERATION_TEXT.items()


def test_other_text_stays_text_in_xmp():
    text = {"Comment": "</rdf:RDF> & \x01 猫"}
    upscale_file(save_png(text), "webp")
    xmp = ElementTree.fromstring(decode_image(Path("a-large.webp")).metadata.xmp)
    assert json.loads(xmp.find(".//{*}Text").text) == text


@pytest.mark.parametrize("source_suffix", SUFFIXES)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_exif_icc_and_dpi_are_kept_with_the_orientation_reset(source_suffix, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Artist: "Jane", Base.ResolutionUnit: 2})
    exif.update({Base.XResolution: 300, Base.YResolution: 300})
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.ExifImageWidth: 12}
    exif[IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    IMAGE.save(f"a.{source_suffix}", exif=exif.tobytes(), icc_profile=profile, dpi=(300, 300))

    output = upscale_file(f"a.{source_suffix}", suffix)
    exif = output.getexif()
    assert (output.size, exif[Base.Orientation]) == ((16, 24), 1)
    assert output.info["icc_profile"] == profile
    assert exif[Base.Artist] == "Jane"
    assert exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2020:01:02 03:04:05"
    assert exif.get_ifd(IFD.Exif)[Base.ExifImageWidth] == 16
    assert exif.get_ifd(IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] == "N"
    assert float(exif[Base.XResolution]) == pytest.approx(300, abs=0.01)
    if suffix != "webp":  # which has no resolution outside EXIF
        assert float(output.info["dpi"][1]) == pytest.approx(300, abs=0.01)


def test_xmp_is_kept_with_the_orientation_reset():
    xmp = '<rdf:RDF><rdf:Description tiff:Orientation="6" xmp:Rating="5"/></rdf:RDF>'
    output = upscale_file(save_png({"XML:com.adobe.xmp": xmp}), "png")
    assert output.size == (16, 24)
    assert 'tiff:Orientation="1" xmp:Rating="5"' in output.text["XML:com.adobe.xmp"]


def test_no_metadata_keeps_only_what_affects_the_appearance():
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Artist: "private"})
    source = save_png({"workflow": "private"}, {b"gAMA": struct.pack(">I", 100000)}, exif=exif)
    output = upscale_file(source, "png", "--no-metadata")
    assert (output.size, output.info["gamma"]) == ((16, 24), 1)
    assert b"private" not in Path("a-large.png").read_bytes()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_samples_keep_their_depth(suffix, channels):
    values = [30001, 20002, 10003, 40004][:channels]  # none is a multiple of 257
    Path("a.png").write_bytes(build_png_16_bit(np.full((8, 12, channels), values)))
    assert run_upscale("a.png", "-o", f"b.{suffix}") == 0
    output = pyvips.Image.new_from_buffer(Path(f"b.{suffix}").read_bytes(), "")
    assert output.format == "ushort"
    assert np.abs(np.subtract(output(5, 5), values)).max() <= 1


def test_float_tiff_keeps_values_outside_0_to_1(capsys):
    Image.new("F", (8, 8), 6.5).save("a.tif")
    assert np.allclose(upscale_file("a.tif", "tif"), 6.5, atol=1e-4)
    assert run_upscale("a.tif") == 1
    assert "--format tiff" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
def test_transparency_and_hidden_colors_are_kept(suffix):
    image = Image.new("RGBA", (24, 8), (200, 10, 30, 0))
    image.paste((*COLOR, 255), (0, 0, 12, 8))
    output = upscale_file(save_png(image=image), suffix)
    assert (output.getpixel((2, 2)), output.getpixel((45, 2))) == ((*COLOR, 255), (200, 10, 30, 0))


def test_jpeg_accepts_an_opaque_alpha_channel():
    assert upscale_file(save_png(image=IMAGE.convert("RGBA")), "jpg").mode == "RGB"


LINEAR_GAMMA, DISPLAY_P3, PQ = (
    {b"gAMA": struct.pack(">I", 100000)},
    {b"cICP": bytes([12, 13, 0, 1])},
    {b"cICP": bytes([9, 16, 0, 1])},
)
P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)


@pytest.mark.parametrize("chunks", [LINEAR_GAMMA | {b"cHRM": P3_CHROMATICITIES}, PQ])
def test_png_color_chunks_are_copied(chunks):
    assert upscale_file(save_png(chunks=chunks), "png").getpixel((4, 4)) == COLOR
    for chunk in chunks.items():
        assert pack_png_chunk(*chunk) in Path("a-large.png").read_bytes()


def encode_srgb(linear):
    return 255 * (1.055 * np.asarray(linear) ** (1 / 2.4) - 0.055)


P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
P3_COLOR = np.array([150, 100, 70])


@pytest.mark.parametrize("suffix", ["jpg", "webp", "tif"])
@pytest.mark.parametrize(
    ("chunks", "color", "expected"),
    [
        (LINEAR_GAMMA, COLOR, encode_srgb(np.divide(COLOR, 255))),
        (LINEAR_GAMMA, (90,), encode_srgb(90 / 255)),
        (DISPLAY_P3, P3_COLOR, encode_srgb(P3_TO_SRGB @ ((P3_COLOR / 255 + 0.055) / 1.055) ** 2.4)),
    ],
)
def test_other_formats_show_the_same_color_through_an_icc_profile(chunks, color, expected, suffix):
    image = Image.new("RGB" if len(color) == 3 else "L", (8, 8), tuple(map(int, color)))
    output = upscale_file(save_png(chunks=chunks, image=image), suffix)
    if profile := output.info.get("icc_profile"):
        srgb = ImageCms.createProfile("sRGB")
        output = ImageCms.profileToProfile(output, io.BytesIO(profile), srgb, outputMode="RGB")
    assert np.abs(np.subtract(output.getpixel((4, 4)), expected)).max() <= 2


@pytest.mark.parametrize("bit_depth", [8, 10])
def test_avif_cicp_becomes_a_png_chunk(bit_depth):
    if bit_depth == 8 and ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow cannot read AVIF")
    image = pyvips.Image.new_from_array(np.array(IMAGE), interpretation="srgb")
    data = bytearray(image.write_to_buffer(".avif", bitdepth=bit_depth, lossless=True))
    struct.pack_into(">HH", data, data.index(b"nclx") + 4, 9, 16)
    Path("a.avif").write_bytes(data)
    assert upscale_file("a.avif", "png").getpixel((4, 4)) == COLOR
    assert pack_png_chunk(b"cICP", PQ[b"cICP"]) in Path("a-large.png").read_bytes()


@pytest.mark.parametrize(
    ("options", "suffix", "message"),
    [
        ({"image": Image.new("RGBA", (8, 8))}, "jpg", "cannot store its transparency"),
        ({"chunks": PQ}, "webp", "only PNG can store its color space"),
        ({"text": {"workflow": "{" * 70000}}, "jpg", "--no-metadata"),
        ({"image": Image.new("L", (9000, 1))}, "webp", "limit of 16383 pixels"),
    ],
)
def test_format_that_would_lose_data_is_refused(options, suffix, message, capsys):
    assert run_upscale(save_png(**options), "-o", f"b.{suffix}") == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["a.png"]
