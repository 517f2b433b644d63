"""Validate a caller's images and labels, and convert them to uint8 (N, H, W, C) arrays by class."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from .image_io import SIZE_SAMPLE_COUNT
from .transform import ImageTransform

Label = Any  # int or str; one model has one type
MAX_CLASSES = 1000  # replay then has only 100 images for each
LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601, as in Pillow
FLOAT_TOLERANCE = 1e-3  # resizing can leave a value just outside [0, 1]
ENCODE_BATCH_SIZE = 256
CHUNK_SIZE = 4096  # images in one temporary array


@dataclass(frozen=True)
class EncodedImages:
    """A feature encoder's output, with what the input checks need to know of each image."""

    views: np.ndarray  # float16 (N, views, features): of each image, and of any flip of it
    checksums: np.ndarray  # uint32 (N,), of the pixels: features' last bits vary by processor
    is_blank: np.ndarray  # bool (N,)

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, indices: Any) -> EncodedImages:
        return EncodedImages(self.views[indices], self.checksums[indices], self.is_blank[indices])


Images = np.ndarray | EncodedImages
ImagesByClass = dict[Label, Any]  # of `Images`


@dataclass(frozen=True)
class Splits:
    train: ImagesByClass
    test: ImagesByClass = field(default_factory=dict)
    source_size: int = 0  # the images' median longer side, if they have been resized


@dataclass(frozen=True)
class ImageReader:
    """How images become arrays. With `encode`, large images are never all in memory."""

    transform: ImageTransform = ImageTransform(32)
    encode: Callable[[np.ndarray], Any] | None = None

    def stack_images(self, images: Iterable[np.ndarray], count: int = -1) -> Images:
        """From the results of `transform`. Given their `count`, it allocates once."""
        if self.encode is None:
            size = self.transform.size
            return np.fromiter(images, np.dtype((np.uint8, (size, size, 3))), count)
        parts = (
            self.encode(np.stack(batch))
            for batch in batched(images, ENCODE_BATCH_SIZE, strict=False)
        )
        # Reading in rows allocates once. Concatenating the parts would need twice the memory.
        first = next(parts)
        dtype = [(name, column.dtype, column.shape[1:]) for name, column in vars(first).items()]
        rows = (
            row for part in chain([first], parts) for row in zip(*vars(part).values(), strict=True)
        )
        table = np.fromiter(rows, np.dtype(dtype, align=True), count)
        return EncodedImages(**{name: table[name] for name in vars(first)})


def read_task(images: Any, labels: Any, reader: ImageReader) -> Splits:
    """Group the arguments of `TMN.learn` by class."""
    if labels is None:
        labels = []
        images = iterate_images(images, labels)
    images, source_size = read_inputs(images, reader)
    indices = defaultdict(list)
    for index, label in enumerate(validate_labels(labels, len(images))):
        indices[label].append(index)
    return Splits({label: images[indices[label]] for label in indices}, source_size=source_size)


def iterate_images(dataset: Any, labels: list[Any]) -> Iterator[Any]:
    """The images of a `Dataset`, a `DataLoader` or another iterable. It appends to `labels`.

    An item is (image, label), Avalanche's (image, label, task), or a batch of either.
    """
    is_map_style = not hasattr(dataset, "__iter__") and hasattr(dataset, "__len__")
    is_batched = getattr(dataset, "batch_sampler", None) is not None
    for item in map(dataset.__getitem__, range(len(dataset))) if is_map_style else dataset:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise ValueError(
                "without labels, images must yield (image, label) or (image, label, task), got "
                + (f"{len(item)} values" if isinstance(item, tuple | list) else type(item).__name__)
            )
        images, item_labels = item[:2]
        if is_batched or getattr(images, "ndim", 0) == 4:
            labels += validate_labels(item_labels, len(images))
            yield from images
        else:
            labels.append(item_labels)
            yield images


def read_inputs(images: Any, reader: ImageReader) -> tuple[Images, int]:
    """An array as it is, or single images as `reader` reads files. Also returns the source size."""
    if is_array_like(images):
        return validate_images(images), 0
    sizes = []

    def transform_images() -> Iterator[np.ndarray]:
        for image in images:
            if not isinstance(image, Image.Image):
                (array,) = validate_images(image[None] if hasattr(image, "shape") else [image])
                image = convert_to_pil(array)
            sizes.append(max(image.size))
            yield reader.transform(image)
        if not sizes:
            raise ValueError("images must have at least one image, got 0")

    stacked = reader.stack_images(transform_images())
    if isinstance(stacked, np.ndarray) and not has_color(stacked):
        stacked = stacked[..., :1]
    return stacked, statistics.median_low(sizes[:SIZE_SAMPLE_COUNT])


def is_array_like(images: Any) -> bool:
    """Whether they are one array, or could be stacked into one as they are."""
    if not isinstance(images, list | tuple):
        return isinstance(images, np.ndarray | torch.Tensor) or not np.iterable(images)
    shapes = {None if isinstance(image, Image.Image) else np.shape(image) for image in images}
    return len(shapes) <= 1 and None not in shapes


def validate_images(images: Any) -> np.ndarray:
    """Return an array or a tensor, with channels first, last or absent, as uint8 (N, H, W, C)."""
    if isinstance(images, list | tuple) and images and isinstance(images[0], torch.Tensor):
        images = torch.stack([torch.as_tensor(image).cpu() for image in images])
    if isinstance(images, torch.Tensor):
        images = images.detach().cpu()
        images = images.float() if images.dtype == torch.bfloat16 else images
    try:
        images = np.asarray(images)
    except ValueError as error:
        raise ValueError(f"images must have one shape: {error}") from None
    shape, is_float = images.shape, images.dtype.kind == "f"
    if images.dtype != np.uint8 and not is_float:
        raise ValueError(f"images must be uint8, or floats from 0 to 1, got {images.dtype}")
    if len(shape) == 3 and shape[0] == 3 and is_float:
        raise ValueError(
            f"images of shape {shape} could be one RGB image or three grayscale ones: give "
            "(N, channels, H, W)"
        )
    if len(shape) == 3 and shape[2] > 4:  # otherwise it is a single H×W×C image
        images = images[..., None]
    elif len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4:
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in shape[1:]:
        raise ValueError(
            f"images must be N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels, got {shape}"
        )
    return convert_floats_to_uint8(images) if is_float else images


def convert_floats_to_uint8(images: np.ndarray) -> np.ndarray:
    low, high = images.min(initial=np.inf), images.max(initial=-np.inf)
    if not (low >= -FLOAT_TOLERANCE and high <= 1 + FLOAT_TOLERANCE):
        cause = (
            "normalized: remove Normalize"
            if low < 0 or high < 8
            else "from 0 to 255: convert to uint8"
        )
        raise ValueError(
            f"float images must be from 0 to 1, got {low:.3g} to {high:.3g}"
            + ("" if np.isnan(low) else f". They seem to be {cause}")
        )
    chunks = (np.float32(255) * chunk.clip(0, 1) for chunk in split_into_chunks(images))
    return np.concatenate([chunk.round().astype(np.uint8) for chunk in chunks])


def convert_to_pil(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[:, :, 0] if image.shape[2] == 1 else image)


def split_into_chunks(images: np.ndarray) -> list[np.ndarray]:
    return np.array_split(images, 1 + len(images) // CHUNK_SIZE)


def has_color(images: np.ndarray) -> bool:
    return any((chunk[..., 1:] != chunk[..., :1]).any() for chunk in split_into_chunks(images))


def resize_and_convert(images: np.ndarray, transform: ImageTransform, channels: int) -> np.ndarray:
    """(N, size, size, channels), resized exactly as files are."""
    if images.shape[1:3] != (transform.size, transform.size) or transform.crop_fraction != 1:
        resized = np.empty((len(images), transform.size, transform.size, images.shape[3]), np.uint8)
        for image, result in zip(images, resized, strict=True):
            result.flat = np.asarray(transform.resize_image(convert_to_pil(image)))
        images = resized
    if images.shape[3] > channels:
        chunks = split_into_chunks(images)
        return np.concatenate([(chunk @ LUMA_WEIGHTS).round().astype(np.uint8) for chunk in chunks])
    return images.repeat(channels, 3) if images.shape[3] < channels else images


def validate_labels(labels: Any, image_count: int) -> list[Label]:
    """Return one task's labels as Python values."""
    if isinstance(labels, str | bytes) or not np.iterable(labels):
        raise ValueError(f"labels must be a sequence with one label for each image, got {labels!r}")
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    values = list(map(convert_label, values))
    if len(values) != image_count:
        raise ValueError(
            f"labels must match images, got {len(values)} labels for {image_count} images"
        )
    if not values:
        raise ValueError("images must have at least one image, got 0")
    validate_label_types(values)
    return values


def convert_label(label: Any) -> Label:
    """A NumPy scalar or a 0-d tensor as a Python value."""
    return label.item() if getattr(label, "ndim", 1) == 0 else label


def validate_label_types(labels: Iterable[Label]) -> None:
    if (types := set(map(type, labels))) not in ({int}, {str}):
        names = " and ".join(sorted(label_type.__name__ for label_type in types))
        raise ValueError(f"a model's labels must be all ints or all strings, got {names}")


def validate_task(
    known_labels: Collection[Label], task: ImagesByClass, min_class_size: int
) -> None:
    """Reject too many classes, and those so small that G could only reproduce their images."""
    validate_label_types(labels := {*known_labels, *task})
    if len(labels) > MAX_CLASSES:
        raise ValueError(f"{len(labels)} classes are over the limit of {MAX_CLASSES}")
    counts = {label: len(find_distinct_indices(task[label], min_class_size)) for label in task}
    if small := [f"{label!r} has {n}" for label, n in counts.items() if n < min_class_size]:
        raise ValueError(
            f"a class needs {min_class_size} different images, or the model would reveal them: "
            f"{', '.join(small)}. Add images or, if they are public, set blend to 1 (--blend 1)"
        )


def drop_duplicates(images: Images) -> Images:
    """Copies would multiply an image's weight in every statistic of its class."""
    indices = find_distinct_indices(images, len(images))
    return images if len(indices) == len(images) else images[indices]


def find_distinct_indices(images: Images, max_count: int) -> list[int]:
    """The first index of each different image, up to `max_count` of them.

    Blank images would not hide another image, so they count as one. If all are blank there is
    nothing to hide, and each counts.
    """
    keys: Iterable[int | None]
    if isinstance(images, EncodedImages):
        pairs = zip(images.is_blank, images.checksums, strict=True)
        keys = (None if is_blank else checksum for is_blank, checksum in pairs)
    else:
        keys = (None if (x == x[0, 0]).all() else hash(x.tobytes()) for x in images)
    first_indices: dict[int | None, int] = {}
    for index, key in enumerate(keys):
        first_indices.setdefault(key, index)
        if len(first_indices) >= max_count:
            break
    is_all_blank = list(first_indices) == [None]
    return list(range(min(len(images), max_count)) if is_all_blank else first_indices.values())
