"""python -m tmn_ref.edit RUN --out NEW: remove or rename classes. RUN is not changed."""

import copy
import unicodedata
from pathlib import Path

from .cli import Parser, add_model_arguments, exit_on_user_error, load_model
lazy from .checkpoint import write_checkpoint
lazy from .editing import remove_classes, rename_class
lazy from .model import Model
lazy from .runs.directory import lock_output_directory, validate_output_directory
lazy from .runs.metrics import format_truncated_list


def main(argv: list[str] | None = None) -> None:
    parser = Parser("edit", "RUN --out NEW", "Remove or rename classes, without any image.")
    add_model_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="The new model's directory.")
    parser.add_argument(
        "--remove", nargs="+", action="extend", default=[], metavar="CLASS", help="Applied first."
    )
    parser.add_argument(
        "--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="Repeatable."
    )
    args = parser.parse_args(argv)
    if not (args.remove or args.rename):
        parser.error("give --remove or --rename")
    if args.out.resolve().is_relative_to(args.run.resolve()):
        raise ValueError(f"--out {args.out} must be outside {args.run}, which is never changed")
    validate_output_directory(args.out, resume=False)
    model = load_model(args)
    removed_labels = [parse_label(text, model) for text in args.remove]
    renames = [(parse_label(old, model), parse_label(new, model)) for old, new in args.rename]

    renamed = copy.copy(model)  # so that an invalid name fails before any training
    renamed.tasks = [[x for x in task if x not in removed_labels] for task in model.tasks]
    for old_label, new_label in renames:
        renamed = rename_class(renamed, old_label, new_label)
    if removed_labels:
        model = remove_classes(model, removed_labels)
    model.tasks = [task for task in renamed.tasks if task]
    with lock_output_directory(args.out, resume=False):
        write_checkpoint(args.out / "model.pt", model.get_state())
    print(f"The model in {args.out} has {format_truncated_list(list(map(str, model.classes)))}")


def parse_label(text: str, model: Model) -> int | str:
    """An int if the model's labels are; otherwise in Unicode's composed form, like a directory."""
    if isinstance(model.classes[0], int) and text.removeprefix("-").isdecimal():
        return int(text)
    return text if text in model.classes else unicodedata.normalize("NFC", text)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
