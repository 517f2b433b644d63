"""Find and decode image files. It imports no torch, so that worker processes start fast."""

import io
import multiprocessing
import os
import signal
import statistics
import struct
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import IO

import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from .transform import ImageTransform

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

FORMATS = "JPEG PNG BMP GIF TIFF WEBP PPM AVIF HEIF JPEG2000 ICO TGA".split()
SUFFIXES = (
    *".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .tif .tiff .webp .heic .heif .hif".split(),
    *".pbm .pgm .ppm .pnm .avif .jp2 .ico .tga".split(),
    # Pillow cannot read these. They are reported as unreadable, not skipped.
    *".jxl .dng .cr2 .cr3 .nef .arw .dcm .svg .psd".split(),
)
SYSTEM_NAMES = {
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini"),
}
MAX_PIXELS = 300_000_000  # the largest phone cameras give 200 million
SIZE_SAMPLE_COUNT = 15  # images whose size tells whether a dataset has photographs
DECODE_BATCH_SIZE = 1024
PNG_SIGNATURE, JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 select the color space
ORIENTATION_PREFIXES = (b"Exif", b"Raw profile type exif", b"XML:com.adobe.xmp", b"http://ns.adobe")


def is_hidden_or_system_file(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_NAMES


def find_images(root: Path, skipped_paths: list[str] | None = None) -> Iterator[str]:
    """The image files under `root`, in a fixed order. Other files are added to `skipped_paths`.

    A directory that cannot be listed comes last, so that reading it reports the cause.
    """
    visited = set()
    errors: list[OSError] = []
    for directory, children, names in os.walk(root, onerror=errors.append, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:  # a cycle of symbolic links
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(name for name in children if not is_hidden_or_system_file(name))
        for name in sorted(name for name in names if not is_hidden_or_system_file(name)):
            if name.lower().endswith(SUFFIXES):
                yield os.path.join(directory, name)
            elif skipped_paths is not None:
                skipped_paths.append(os.path.join(directory, name))
    yield from (str(error.filename) for error in errors)


def read_image(path: str, transform: ImageTransform) -> np.ndarray:
    """If Pillow rejects a file, it is tried without metadata: first with its orientation kept."""
    # Given a path, Pillow would map an uncompressed TIFF into memory, and corrupt a rotated one.
    with open(path, "rb") as file:
        try:
            return decode_image(file, transform)
        except Exception:
            for keep_orientation in True, False:
                file.seek(0)
                with suppress(Exception):
                    return decode_image(
                        io.BytesIO(strip_metadata(file, keep_orientation)), transform
                    )
            raise


def decode_image(file: IO[bytes], transform: ImageTransform) -> np.ndarray:
    with Image.open(file, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(
                f"its size {image.size} is over the limit of {MAX_PIXELS // 10**6} megapixels"
            )
        side = min(8 * transform.size, max(512, 2 * transform.size))
        image.draft(None, (side, side))  # a large JPEG decodes faster at a reduced size
        return transform(image)


def strip_metadata(file: IO[bytes], keep_orientation: bool) -> bytes:
    """A PNG or JPEG file with only the parts that decide its pixels. Of other files, nothing."""
    parts = [file.read(2)]
    if parts[0] == JPEG_SIGNATURE:
        while (header := file.read(4))[1] != 0xDA:  # the start of the scan
            payload = file.read(int.from_bytes(header[2:]) - 2)
            has_orientation = keep_orientation and payload.startswith(ORIENTATION_PREFIXES)
            if header[1] not in JPEG_METADATA_MARKERS or has_orientation:
                parts += header, payload
        return b"".join([*parts, header, file.read()])
    if parts[0] + file.read(6) != PNG_SIGNATURE:
        return b""
    parts = [PNG_SIGNATURE]
    while len(header := file.read(8)) == 8:
        size, chunk_type = struct.unpack(">I4s", header)
        payload, checksum = file.read(size), file.read(4)
        has_orientation = chunk_type == b"eXIf" or payload.startswith(ORIENTATION_PREFIXES)
        is_intact = zlib.crc32(chunk_type + payload) == int.from_bytes(checksum)
        if chunk_type in PNG_PIXEL_CHUNKS or (keep_orientation and has_orientation and is_intact):
            parts += header, payload, checksum
    return b"".join(parts)


def read_images(
    paths: Iterable[str], transform: ImageTransform
) -> Iterator[list[tuple[str, np.ndarray | str]]]:
    """Batches of (path, its pixels or an error message), decoded on up to eight cores."""
    worker_count = min(8, os.process_cpu_count() or 1)
    read = partial(try_read_image, transform=transform)
    executor = ProcessPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        for batch in batched(paths, DECODE_BATCH_SIZE, strict=False):
            images = executor.map(read, batch, chunksize=-(-len(batch) // (4 * worker_count)))
            yield list(zip(batch, images, strict=True))
    except BrokenProcessPool:
        raise OSError("a process that decodes images was killed, perhaps out of memory") from None
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def get_median_image_size(paths: Iterable[str]) -> int:
    """The median longer side of the first few images, in pixels."""
    sizes = []
    for path in islice(paths, SIZE_SAMPLE_COUNT):
        with (
            warnings.catch_warnings(action="ignore"),
            suppress(Exception),  # `read_images` reports a bad file
            Image.open(path) as image,
        ):
            sizes.append(max(image.size))
    return statistics.median_low(sizes or [0])


def initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # about metadata that is not used
    Image.MAX_IMAGE_PIXELS = None  # `decode_image` has its own limit
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """A parent that is killed cannot shut its workers down."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def try_read_image(path: str, transform: ImageTransform) -> np.ndarray | str:
    try:
        return read_image(path, transform)
    except UnidentifiedImageError:
        return f"cannot read {path}: it is corrupt, or in an unsupported format"
    except Exception as error:  # decoders raise many types
        return f"cannot read {path}: {error}"
