"""Results quoted from Wang et al. (2020), in percent, and whether a run is comparable to them."""

from collections.abc import Mapping
from typing import Any

from ..data.inputs import Splits
from .options import DataOptions

REPORTED_CLASS_COUNTS = {
    "mnist": (5, 10),
    "svhn": (5, 10),
    "cifar10": (5, 10),
    "imagenet50": (30, 50),
}
PaperRow = dict[str, tuple[float, float]]  # by dataset, the accuracy at its two class counts
SPLIT_SIZES = {"mnist": (60_000, 10_000), "svhn": (73_257, 26_032), "cifar10": (50_000, 10_000)}
MNIST_TEST_PIXEL_SUM = 264_923_200  # Fashion-MNIST has the same file names and sizes


def identify_protocol(
    dataset: str, options: DataOptions, tasks: list[list[str]], data: Splits
) -> str | None:
    """Whether a run has the paper's tasks, on the "original" data or a "copy". None if not.

    A copy is image files in place of a dataset's own archive, and may have lost detail.
    """
    task_sizes = {len(task) for task in tasks}
    split_sizes = tuple(sum(map(len, split.values())) for split in (data.train, data.test))
    if options.validate:
        return None
    if dataset == "imagenet50":  # the paper has about 1,300 images in each class
        return "original" if task_sizes == {10} and split_sizes[0] > 60_000 else None
    is_in_order = [name for task in tasks for name in task] == list(data.train)
    if split_sizes != SPLIT_SIZES.get(dataset) or task_sizes != {1} or not is_in_order:
        return None
    if dataset == "mnist" and sum(int(x.sum()) for x in data.test.values()) != MNIST_TEST_PIXEL_SUM:
        return None
    has_files = options.data and any((options.data / name).is_dir() for name in ("train", "Train"))
    return "copy" if dataset == "cifar10" and has_files else "original"


def is_comparable_to_paper(results: Mapping[str, Any]) -> bool:
    """It needs the paper's protocol, and no pretrained weights."""
    is_pretrained = results["config"].get("encoder", "pixels") not in ("pixels", "patches")
    return not is_pretrained and results["protocol"] is not None


def build_row(*pairs: tuple[float, float] | None) -> PaperRow:
    return {name: pair for name, pair in zip(REPORTED_CLASS_COUNTS, pairs, strict=False) if pair}


TABLE1 = {
    "joint": build_row((99.87, 99.24), (92.99, 88.72), (83.40, 77.82), (57.35, 49.88)),
    "EEIL": build_row(None, None, None, (27.87, 11.80)),
    "iCaRL": build_row((84.61, 55.8), None, (57.30, 43.69), (29.38, 28.98)),
    "dgmw-r": build_row(None, None, None, (36.87, 18.84)),
    "EWC-M": build_row((70.62, 77.03), (39.84, 33.02)),
    "DGR": build_row((90.39, 85.40), (61.29, 47.28)),
    "MeRGAN": build_row((98.19, 97.00), (80.90, 66.78)),
    "dgmw": build_row((98.75, 96.46), (83.93, 74.38), (72.45, 56.21), (32.14, 17.82)),
    "tmn": build_row((98.80, 96.72), (87.12, 77.08), (72.72, 61.24), (38.23, 28.08)),
}
TABLE2 = {
    "dgmw": build_row(None, (84.82, 73.27), (68.85, 54.40), (30.34, 17.84)),
    "no-ewc": build_row(None, (84.99, 73.81), (69.18, 55.70), (32.05, 18.18)),
    "aux-ewc": build_row(None, (86.56, 75.28), (71.16, 59.80), (36.05, 25.36)),
    "classifier-ewc": build_row(None, (86.34, 75.45), (70.33, 57.32), (34.21, 19.55)),
    "tmn": TABLE1["tmn"],
    "classifier-si": build_row(None, (86.29, 75.40)),
    "both-si": build_row(None, (86.41, 75.58)),
}
TABLE4 = {  # layer → (cosine, correlation). The paper's normalization layers are batch norms.
    "mnist": {
        "conv1.weight": (0.6586, 0.2285), "conv2.weight": (0.3996, 0.3566),
        "conv3.weight": (0.1625, 0.1486), "norm2.weight": (0.5078, 0.0250),
        "norm3.weight": (0.5576, -0.0251),
    },
    "svhn": {
        "conv1.weight": (0.7000, -0.0196), "conv2.weight": (0.2031, 0.0806),
        "conv3.weight": (0.0783, -0.0061), "norm2.weight": (0.4378, -0.0869),
        "norm3.weight": (0.4788, -0.0747),
    },
}  # fmt: skip
TABLE5 = {
    "aux_accuracy": build_row(None, (86.34, 74.81), (70.40, 59.96), (36.46, 26.90)),
    "classifier_accuracy": build_row(None, (86.35, 75.12), (69.36, 53.11), (36.65, 24.33)),
    "accuracy": TABLE1["tmn"],
}
