"""python -m tmn_ref.predict RUN PATH...: label images, as CSV on standard output."""

import csv
import io
import re
import sys
from itertools import chain
from pathlib import Path

from .cli import (
    Parser,
    add_model_arguments,
    exit_on_user_error,
    format_error,
    load_model,
    parse_probability,
)
lazy from .data.image_io import find_images, read_images
lazy from .method.classifier import compute_max_probabilities

COLUMN_NAMES = ("label", "confidence")


def escape_formula(cell: str) -> str:
    """An apostrophe wherever a spreadsheet, splitting at commas or not, would see a formula."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)


def write_row(cells: list[object]) -> None:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # it quotes a carriage return only if its lines end in one
    print(line.getvalue().removesuffix("\r\n"))


def main(argv: list[str] | None = None) -> None:
    description = "Label images with a trained model. Writes CSV: path,label,confidence."
    parser = Parser("predict", "RUN PATH...", description)
    add_model_arguments(parser)
    parser.add_argument("paths", type=Path, nargs="+", help="Images, or directories to search.")
    parser.add_argument(
        "--top-k", type=int, default=1, metavar="K", help="Add columns for the next K − 1 labels."
    )
    parser.add_argument(
        "--min-confidence",
        type=parse_probability,
        default=0.0,
        metavar="P",
        help="Leave a label empty if its confidence is under P.",
    )
    args = parser.parse_intermixed_args(argv)
    if args.top_k < 1:
        raise ValueError(f"--top-k must be positive, got {args.top_k}")
    if missing := [path for path in args.paths if not path.exists()]:
        raise ValueError(f"{missing[0]} does not exist")
    model = load_model(args)
    reader, top_k = model.build_reader(), min(args.top_k, len(model.classes))
    labels = [escape_formula(label) if isinstance(label, str) else label for label in model.classes]
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    paths = chain.from_iterable(find_images(p) if p.is_dir() else [str(p)] for p in args.paths)
    file_count = error_count = 0
    for batch in read_images(paths, reader.transform):
        if not file_count:
            write_row(["path", *(name + suffix for suffix in suffixes for name in COLUMN_NAMES)])
        file_count += len(batch)
        images = [(path, image) for path, image in batch if not isinstance(image, str)]
        for message in (result for _, result in batch if isinstance(result, str)):
            print(f"error: {format_error(message)}", file=sys.stderr)
            error_count += 1
        if not images:
            continue
        stacked = reader.stack_images((image for _, image in images), len(images))
        probabilities = compute_max_probabilities(model.compute_probabilities(stacked)).numpy()
        for (path, _), row in zip(images, probabilities, strict=True):
            cells: list[object] = [escape_formula(path)]
            for index in (-row).argsort(stable=True)[:top_k]:
                cells += (
                    labels[index] if row[index] >= args.min_confidence else "",
                    f"{row[index]:.4f}",
                )
            write_row(cells)
    if not file_count:
        raise ValueError(f"there are no images in {', '.join(map(str, args.paths))}")
    if error_count:
        sys.exit(1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
