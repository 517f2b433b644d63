import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers import ROOT, build_environment
from PIL import Image, ImageOps

from tmn_ref.data.image_io import read_image, read_images
from tmn_ref.data.transform import ImageTransform


def test_an_image_reads_the_same_in_every_format(tmp_path):
    gray = np.add.outer(np.arange(64) * 3, np.arange(48)).astype(np.uint8)
    clean, exif = Image.fromarray(gray), Image.Exif()
    exif[0x0112] = 6
    clean.rotate(90, expand=True).save(tmp_path / "camera.JPG", exif=exif, quality=98)
    clean.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    clean.convert("P").save(tmp_path / "palette.gif")
    clean.convert("RGBA").save(tmp_path / "alpha.webp", lossless=True)
    clean.save(tmp_path / "really a png.jpg", "png")
    for name in "16.png", "16.tif", "16.pgm":
        Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / name)
    Image.fromarray(gray.astype(np.float32) / 255).save(tmp_path / "float.tif")
    Image.merge("LA", [Image.new("L", clean.size), Image.fromarray(~gray)]).save(
        tmp_path / "ink.png"
    )
    expected = np.asarray(clean.convert("RGB").resize((32, 32), Image.Resampling.BILINEAR))
    for path in tmp_path.iterdir():
        assert (
            np.abs(read_image(str(path), ImageTransform(32)).astype(int) - expected).max() <= 2
        ), path.name


IMAGE_FIXTURES = ROOT / "tests/fixtures/images"  # each shows expected.png


def decode_files(*paths, bits=0):
    batches = read_images(map(str, paths), ImageTransform(32, bits=bits))
    return [image for batch in batches for _, image in batch]


@pytest.mark.parametrize("path", sorted(IMAGE_FIXTURES.iterdir()), ids=lambda path: path.name)
def test_each_fixture_file_decodes_to_the_expected_image(path):
    actual, expected = decode_files(path, IMAGE_FIXTURES / "expected.png", bits=10)
    assert np.abs(actual.astype(int) - expected).mean() < 1.5


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_every_exif_orientation_is_applied(tmp_path, orientation, suffix):
    image, exif = Image.open(IMAGE_FIXTURES / "expected.png"), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "stored.png", exif=exif)
    ImageOps.exif_transpose(Image.open(tmp_path / "stored.png")).save(tmp_path / "upright.bmp")
    image.save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    paths = tmp_path / f"a.{suffix}", tmp_path / "upright.bmp"
    assert np.array_equal(*(read_image(str(path), ImageTransform(32)) for path in paths))


def test_an_ambiguous_bit_depth_is_an_error():
    path = IMAGE_FIXTURES / "10_bits_in_16.png"
    assert "--bits 10" in decode_files(path)[0] and "from 0 to 255" in decode_files(path, bits=8)[0]
    assert decode_files(path, bits=16)[0].max() == 4


def test_a_very_large_photograph_is_read_quietly_up_to_a_limit(tmp_path, capfd):
    Image.new("L", (64, 64), 90).save(file := io.BytesIO(), "jpeg")
    for name, side in ("200", 14_200), ("400", 20_000):  # the header alone sets the size
        sides = side.to_bytes(2) * 2
        content = file.getvalue().replace(b"\x08\x00\x40\x00\x40", b"\x08" + sides)
        (tmp_path / f"{name}.jpg").write_bytes(content)
    large, too_large = decode_files(tmp_path / "200.jpg", tmp_path / "400.jpg")
    assert large.shape == (32, 32, 3) and "300 megapixels" in too_large
    assert capfd.readouterr().err == ""


class ExitOnUnpickle:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_killed_worker_is_an_error():
    with pytest.raises(OSError, match="was killed"):
        list(read_images([str(IMAGE_FIXTURES / "expected.png")], ExitOnUnpickle()))


def encode_png(values, color_type, *chunks):
    """A 16-bit PNG file of `values`, (H, W, channels), with `chunks` of (type, payload)."""
    header = struct.pack(">IIBB3x", values.shape[1], values.shape[0], 16, color_type)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    parts = (len(x).to_bytes(4) + name + x + zlib.crc32(name + x).to_bytes(4) for name, x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


PIXELS = np.random.default_rng(0).integers(1, 255, size=(32, 32, 3))


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (2, 3)])
def test_a_transparent_16_bit_value_becomes_white(tmp_path, color_type, channels):
    values = PIXELS[..., :channels] * 257
    values[:8], values[8:16] = 1, 2  # they differ only in the low byte
    (tmp_path / "a.png").write_bytes(encode_png(values, color_type, (b"tRNS", b"\0\1" * channels)))
    actual = read_image(str(tmp_path / "a.png"), ImageTransform(32))
    assert (actual[:8] == 255).all() and (actual[8:16] == 0).all()
    assert (actual[16:] == PIXELS[16:, :, :channels]).all()


@pytest.mark.parametrize(("color_type", "channels"), [(2, 3), (4, 1), (6, 3)])
def test_the_bit_depth_applies_to_color_and_alpha_files(tmp_path, color_type, channels):
    values = (PIXELS[..., :channels] * 1023 / 255).round()
    alpha = np.full((32, 32, int(color_type > 2)), 2**16 - 1)
    (path := tmp_path / "a.png").write_bytes(encode_png(np.dstack([values, alpha]), color_type))
    assert (read_image(str(path), ImageTransform(32, bits=10)) == PIXELS[..., :channels]).all()
    with Image.open(path) as image:  # as from Python, where one object can be used twice
        assert np.array_equal(*(ImageTransform(32, bits=10)(image) for _ in range(2)))
    with pytest.raises(ValueError, match="--bits"):
        read_image(str(path), ImageTransform(32))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 2**16 - 1), (np.float32, 1)])
def test_white_is_zero_is_inverted(tmp_path, dtype, white, compression):
    stored = Image.fromarray(((255 - PIXELS[..., 0]) * (white / 255)).astype(dtype))
    stored.save(tmp_path / "a.tif", tiffinfo={262: 0}, compression=compression)
    assert (read_image(str(tmp_path / "a.tif"), ImageTransform(32)) == PIXELS[..., :1]).all()


@pytest.mark.parametrize("chunk_type", [b"iCCP", b"zTXt", b"pHYs", "bad checksum"])
def test_bad_png_metadata_loses_neither_the_image_nor_its_orientation(tmp_path, chunk_type):
    exif = Image.Exif()
    exif[0x0112] = 3
    chunk = {
        b"pHYs": (chunk_type, b"\0"),
        "bad checksum": (b"tEXt", b"key\0value"),
    }.get(chunk_type, (chunk_type, b"key\0\0" + zlib.compress(bytes(2**21))))
    content = encode_png(PIXELS * 257, 2, chunk, (b"eXIf", exif.tobytes()[6:]))
    (tmp_path / "a.png").write_bytes(content.replace(b"value", b"other"))
    assert (read_image(str(tmp_path / "a.png"), ImageTransform(32)) == PIXELS[::-1, ::-1]).all()


def test_a_truncated_jpeg_color_profile_does_not_lose_the_image(tmp_path):
    Image.fromarray(PIXELS.astype(np.uint8)).save(tmp_path / "clean.jpg")
    content = (tmp_path / "clean.jpg").read_bytes()
    (tmp_path / "a.jpg").write_bytes(content[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + content[2:])
    assert np.array_equal(*decode_files(tmp_path / "a.jpg", tmp_path / "clean.jpg"))


@pytest.mark.parametrize("name", ["cropped", "cropped_and_rotated"])
def test_an_avif_crop_is_applied_before_its_rotation(name):
    paths = (ROOT / f"tests/fixtures/avif/{name}.{suffix}" for suffix in ("avif", "png"))
    actual, expected = (read_image(str(path), ImageTransform(32)) for path in paths)
    assert np.abs(actual.astype(int) - expected).mean() < 1.5


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_workers_exit_when_their_parent_is_killed():
    script = f"""
import os, signal
from tmn_ref.data.image_io import ImageTransform, read_images
batches = read_images([{str(IMAGE_FIXTURES / "expected.png")!r}] * 9, ImageTransform(32))
next(batches)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # The pipes stay open until every process that has inherited them has exited.
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=build_environment(), capture_output=True, timeout=60)
    assert result.returncode == -9
