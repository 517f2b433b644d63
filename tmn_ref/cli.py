"""What the commands share: flags from dataclass fields, and one-line errors."""

import argparse
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NoReturn, get_args, get_origin

lazy import torch

from .config import Config, ResolvedConfig
from .recipes import RECIPES
from .runs.options import DataOptions
lazy from .checkpoint import read_checkpoint
lazy from .model import Model

COMMON_FLAGS = (
    *("data", "out", "init", "resume", "classes_per_task"),
    *("encoder", "recipe", "steps", "seed", "device"),
)


class Parser(argparse.ArgumentParser):
    """An omitted flag is absent from the result, so that its default can be decided later."""

    def __init__(self, command: str, operands: str, description: str) -> None:
        super().__init__(
            usage=f"python -m tmn_ref.{command} {operands} [flags]",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")


def add_model_arguments(parser: Parser) -> None:
    """Those of a command that uses a trained model."""
    parser.add_argument("run", type=Path, help="A run's directory, or a model file.")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--bits", type=int, default=None, help="Bit depth in 16-bit image files.")
    parser.add_argument(
        "--encoder", default=None, help="Another location of the model's pretrained weights."
    )


def load_model(arguments: argparse.Namespace) -> Model:
    """The model that `add_model_arguments` describes."""
    changes = {name: getattr(arguments, name) for name in ("device", "bits", "encoder")}
    return Model.from_state(read_checkpoint(arguments.run), **changes)


def parse_probability(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"it must be from 0 to 1, got {text}")
    return value


def add_training_flags(parser: Parser, command_options: Any, recipe: str) -> None:
    """A flag for each field of `command_options`, `DataOptions` and `ResolvedConfig`."""
    flags: dict[str, tuple[str, Field[Any], str]] = {}  # the section, the field and the help
    for options in command_options, DataOptions:
        flags |= {
            each.name: (f"{options.__doc__}", each, f"{each.doc}") for each in fields(options)
        }
    for each in fields(ResolvedConfig):
        help_text = f"{each.doc}{describe_defaults(each.name, recipe)}"
        flags[each.name] = each.metadata["group"], each, help_text
    sections = {}
    for name in dict.fromkeys([*(name for name in COMMON_FLAGS if name in flags), *flags]):
        title, field, help_text = flags[name]
        title = "The flags that most runs need" if name in COMMON_FLAGS else title
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        sections[title].add_argument(
            f"--{name.replace('_', '-')}",
            help=help_text.replace("%", "%%"),
            **get_argument_options(field.type),
        )


def describe_defaults(name: str, recipe: str) -> str:
    """The value for grayscale images under `recipe`, then any other that a recipe has."""
    if name in ("encoder", "size", "channels"):
        return ""
    default = RECIPES[recipe, "grayscale"][name]
    others = [f"{' '.join(key)}: {t[name]}" for key, t in RECIPES.items() if t[name] != default]
    return f" (default: {'; '.join([str(default), *(others if name != 'recipe' else [])])})"


def get_argument_options(annotation: Any) -> dict[str, Any]:
    """The keywords of `add_argument` for a field of this type."""
    if get_origin(annotation) is UnionType:
        return get_argument_options(get_args(annotation)[0])
    if get_origin(annotation) is tuple:
        return get_argument_options(get_args(annotation)[0]) | {"nargs": "+"}
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation), "type": type(get_args(annotation)[0])}
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": annotation, "metavar": annotation.__name__.upper()}


def extract_fields(arguments: argparse.Namespace, dataclass: Any) -> dict[str, Any]:
    """The flags on the command line that are fields of `dataclass`."""
    names = {each.name for each in fields(dataclass)}
    values = {name: value for name, value in vars(arguments).items() if name in names}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}


def configure_triton(config: Config) -> None:
    """Enable Triton's interpreter if there is no GPU to use. It must precede Triton's import."""
    if config.backend == "triton" and (config.device == "cpu" or not torch.cuda.is_available()):
        os.environ["TRITON_INTERPRET"] = "1"


def format_error(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Bad input or an I/O error ends in one line. Anything else is a bug, and has a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot encode
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        sys.exit(f"error: {format_error(error)}")
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):
            raise
        sys.exit("error: out of memory; try a smaller --batch, --width or --size")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
