"""python -m tmn_ref.train DATASET: learn a dataset's classes, one task after another."""

import ctypes
import platform
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import get_args

from .cli import Parser, add_training_flags, configure_triton, exit_on_user_error, extract_fields
from .config import Config, ResolvedConfig
from .runs.options import DataOptions, DatasetName
lazy from .runs.metrics import format_summary
lazy from .runs.run import execute_run


@dataclass(frozen=True)
class TrainOptions:
    """The run"""

    out: Path | None = field(
        default=None,
        doc="The run's directory. (default: the first unused of runs/DATASET, runs/DATASET-2, …)",
    )
    init: Path | None = field(
        default=None,
        doc="Start from this finished run, with its settings, and add the classes in --data.",
    )
    resume: bool = field(
        default=False, doc="Resume the run in --out, or start it if it has no checkpoint yet."
    )


def main(argv: list[str] | None = None) -> None:
    parser = Parser("train", "DATASET", "Learn classes one task after another, keeping no image.")
    parser.add_argument("dataset", choices=get_args(DatasetName))
    add_training_flags(parser, TrainOptions, recipe="tuned")
    arguments = parser.parse_args(argv)
    options = TrainOptions(**extract_fields(arguments, TrainOptions))
    data_options = DataOptions(**extract_fields(arguments, DataOptions))
    config = Config(**extract_fields(arguments, ResolvedConfig))
    if options.resume and not options.out:
        raise ValueError("--resume needs --out, the run to resume")
    configure_triton(config)
    directory = options.out or find_unused_directory(arguments.dataset)
    results = execute_run(
        arguments.dataset, data_options, config, directory, resume=options.resume, init=options.init
    )
    print(format_summary(results))
    print(f"The model, results and figures are in {directory}")
    if platform.libc_ver()[0] == "glibc":  # otherwise the peak is at exit, and about 70 MB higher
        ctypes.CDLL(None).malloc_trim(0)


def find_unused_directory(dataset: str) -> Path:
    candidates = (Path("runs", f"{dataset}-{i}" if i > 1 else dataset) for i in count(1))
    return next(path for path in candidates if not path.exists())


if __name__ == "__main__":
    with exit_on_user_error():
        main()
