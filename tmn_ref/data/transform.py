"""From a Pillow image in any mode to uint8 RGB at a model's size. It imports no torch."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image

TRANSPOSES_BY_ORIENTATION = {  # from EXIF
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MIN_16_BIT_PEAK = 2**12  # a 16-bit image below this is more likely a 10-bit or 12-bit one
SWAPPED_BYTE_ORDERS = {"16B": "16L", "16L": "16B", "16N": "16B"}  # of Pillow's raw modes
WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation


@dataclass(frozen=True)
class ImageTransform:
    """Its result is (size, size, 3): upright, and on white where the image is transparent."""

    size: int
    # "center" and "squash" are timm's. "unrounded" is "center" without rounding to whole pixels.
    crop_mode: Literal["stretch", "center", "squash", "unrounded"] = "stretch"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    bits: int = 0  # in use in a 16-bit image. 0 takes the file's.

    def __call__(self, image: Image.Image) -> np.ndarray:
        clean_aperture, low_bytes = read_clean_aperture(image), read_low_bytes(image)
        if clean_aperture or low_bytes is not None:  # once loaded, the caller's would lose them
            image = reopen_image(image)
        image.load()
        transpose = None
        with suppress(Exception):  # corrupt metadata does not make an image unreadable
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            transpose = TRANSPOSES_BY_ORIENTATION.get(orientation)
        if image.mode.startswith(("I", "F")) or low_bytes is not None:
            image = self.convert_to_8_bits(image, low_bytes)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        if image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
        if clean_aperture:
            image = image.crop(clean_aperture)
        if transpose is not None:
            image = image.transpose(transpose)
        return np.asarray(self.resize_image(image).convert("RGB"))

    def resize_image(self, image: Image.Image) -> Image.Image:
        (top, bottom), (left, right) = self.get_crop_ranges(image.height, image.width)
        resampling = Image.Resampling[self.interpolation.upper()]
        return image.resize((self.size, self.size), resampling, (left, top, right, bottom))

    def get_crop_ranges(self, height: Any, width: Any) -> list[tuple[Any, Any]]:
        """The rows and the columns that are resized to `size`, in fractional pixels.

        It has no branch on its arguments, so an exported module can pass 0-d integer tensors.
        """
        if self.crop_mode == "stretch":
            return [(0, height), (0, width)]
        shorter = (height + width - abs(height - width)) // 2
        if self.crop_mode == "unrounded":  # it leaves an image of the final size as it is
            is_final_size = (height == self.size) & (width == self.size)
            side = shorter * (self.crop_fraction + (1 - self.crop_fraction) * is_final_size)
            return [((length - side) / 2, (length + side) / 2) for length in (height, width)]
        scale_size, ranges = math.floor(self.size / self.crop_fraction), []
        for length in height, width:
            resized = scale_size if self.crop_mode == "squash" else scale_size * length // shorter
            excess = resized - self.size
            offset = (excess + excess // 2 % 2) // 2  # half of it, rounded to even
            ranges.append((offset * length / resized, (offset + self.size) * length / resized))
        return ranges

    def convert_to_8_bits(self, image: Image.Image, low_bytes: np.ndarray | None) -> Image.Image:
        """Pillow's own conversion would clip at 255, and ignore the bit depth and transparency."""
        values = np.atleast_3d(np.asarray(image))
        if low_bytes is not None:
            values = values.astype(np.uint16) << 8 | low_bytes
        colors = values[..., :3]
        white = 1 if image.mode == "F" else 2 ** self.get_bit_depth(image, int(colors.max())) - 1
        if not 0 <= colors.min() <= colors.max() <= white:
            raise ValueError(
                f"its values must be from 0 to {white}, got {colors.min()} to {colors.max()}"
            )
        if low_bytes is not None and white == 2**16 - 1:
            pixels = np.array(image)
        else:
            pixels = (values * np.float32(255 / white)).round().clip(max=255).astype(np.uint8)
            if values.shape[2] == 4 and values[..., 3].max() > white:  # alpha has all 16 bits
                pixels[..., 3] = values[..., 3] >> 8
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
            pixels = 255 - pixels
        if (transparent_color := image.info.get("transparency")) is not None:
            pixels[(colors == transparent_color).all(2)] = 255
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def get_bit_depth(self, image: Image.Image, max_value: int) -> int:
        """Never inferred from the image's own range: that would scale each image differently."""
        declared = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        if declared < 16 or image.format == "PPM":  # Pillow has scaled a PPM by its header
            return declared
        if not self.bits and 0 < max_value < MIN_16_BIT_PEAK:
            raise ValueError(
                f"it has 16 bits, but no value over {max_value}: give your camera's bit depth, "
                "as in --bits 10 or 12, or --bits 16 if it is only dark"
            )
        return self.bits or 16


def read_file_content(image: Any) -> bytes:
    """The file of an image that has not been loaded yet."""
    position = image.fp.tell()
    image.fp.seek(0)
    content = image.fp.read()
    image.fp.seek(position)
    return content


def reopen_image(image: Image.Image) -> Any:
    duplicate = Image.open(io.BytesIO(read_file_content(image)))
    duplicate.seek(image.tell())
    return duplicate


def read_low_bytes(image: Any) -> np.ndarray | None:
    """Of 16-bit color, Pillow keeps the high bytes. In the other byte order it keeps the low."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF"):
        return None
    raw_modes = [tile.args if isinstance(tile.args, str) else tile.args[0] for tile in tiles]
    channels, _, byte_order = raw_modes[0].partition(";")
    if byte_order not in SWAPPED_BYTE_ORDERS or channels == "RGBa":  # which is premultiplied
        return None
    with reopen_image(image) as duplicate:
        for index, (tile, mode) in enumerate(zip(duplicate.tile, raw_modes, strict=True)):
            # Gray with alpha has no swapped mode, so its four bytes are read as four channels.
            mode = "RGBA" if channels == "LA" else mode[:-3] + SWAPPED_BYTE_ORDERS[byte_order]
            arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            duplicate.tile[index] = tile._replace(args=arguments)
        values = np.asarray(duplicate)
    return values[..., [1, 1, 1, 3]] if channels == "LA" else values


def iterate_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type and the payload of each box of an ISO base media file."""
    offset = 0
    while offset + 8 <= len(content):
        size, box_type = struct.unpack_from(">I4s", content, offset)
        header_size = 16 if size == 1 else 8
        size = struct.unpack_from(">Q", content, offset + 8)[0] if size == 1 else size
        end = max(offset + size, offset + header_size) if size else len(content)
        yield box_type, content[offset + header_size : end]
        offset = end


def read_clean_aperture(image: Any) -> tuple[int, int, int, int] | None:
    """An AVIF file's crop, which Pillow ignores: the `clap` property of its primary item."""
    if (
        image.format != "AVIF"
        or not image.fp
        or b"clap" not in (content := read_file_content(image))
    ):
        return None
    with suppress(LookupError, ZeroDivisionError, struct.error):  # it has none, or it is corrupt
        meta = dict(iterate_boxes(dict(iterate_boxes(content))[b"meta"][4:]))
        containers = dict(iterate_boxes(meta[b"iprp"]))
        properties, table = (
            list(iterate_boxes(containers[b"ipco"])),
            io.BytesIO(containers[b"ipma"]),
        )
        version, flags, item_count = struct.unpack(">B2xBI", table.read(8))
        id_size, index_size = 4 if version else 2, 2 if flags & 1 else 1
        for _ in range(item_count):
            is_primary = int.from_bytes(table.read(id_size)) == int.from_bytes(meta[b"pitm"][4:])
            for _ in range(table.read(1)[0]):
                index = int.from_bytes(table.read(index_size)) % 2 ** (8 * index_size - 1)
                if is_primary and index and properties[index - 1][0] == b"clap":
                    fractions = struct.iter_unpack(">iI", properties[index - 1][1][:32])
                    width, height, x, y = (a / b for a, b in fractions)  # x and y move its center
                    left, top = x + (image.width - width) / 2, y + (image.height - height) / 2
                    box = round(left), round(top), round(left + width), round(top + height)
                    is_valid = (
                        0 <= box[0] < box[2] <= image.width and 0 <= box[1] < box[3] <= image.height
                    )
                    return box if is_valid else None
    return None
