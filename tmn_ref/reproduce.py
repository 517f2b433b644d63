"""python -m tmn_ref.reproduce NAME --out DIR: one of the paper's tables or figures."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from .cli import Parser, add_training_flags, configure_triton, exit_on_user_error, extract_fields
from .config import Config, ResolvedConfig
from .runs.options import DataOptions, DatasetName
lazy from .study.tables import plan_jobs, run_jobs, write_table

TABLE_NAMES = ("table1", "table2", "table3", "table4", "table5", "figure3")


@dataclass(frozen=True)
class StudyOptions:
    """The study"""

    out: Path | None = field(
        default=None,
        doc="The study's directory. Its tables share runs, and only the missing runs are trained.",
    )
    seeds: int = field(
        default=3, doc="Runs of each variant, with seeds from --seed up. (default: 3)"
    )
    datasets: tuple[DatasetName, ...] = field(
        default=(),
        doc="Each may be in --data/NAME. (default: mnist; table3 and figure3: imagenet50)",
    )
    threads: int = field(
        default=1, doc="CPU threads of each run, whatever the number of ranks. (default: 1)"
    )


def main(argv: list[str] | None = None) -> None:
    description = (
        "Make one of the paper's tables or figures. Under torchrun, the ranks divide the runs."
    )
    parser = Parser("reproduce", "NAME --out DIR", description)
    parser.add_argument("name", choices=TABLE_NAMES)
    add_training_flags(parser, StudyOptions, recipe="paper")
    arguments = parser.parse_args(argv)
    study = StudyOptions(**extract_fields(arguments, StudyOptions))
    data_options = DataOptions(**extract_fields(arguments, DataOptions))
    config = Config(**{"recipe": "paper"} | extract_fields(arguments, ResolvedConfig))
    if study.out is None:
        parser.error("--out is required")
    for name, value in ("seeds", study.seeds), ("threads", study.threads):
        if value < 1:
            raise ValueError(f"--{name} must be positive, got {value}")
    configure_triton(config)

    default_dataset = "imagenet50" if arguments.name in ("table3", "figure3") else "mnist"
    datasets = list(dict.fromkeys(study.datasets or [default_dataset]))
    jobs = []
    for dataset in datasets:
        root = find_dataset_directory(dataset, data_options.data, dataset_count=len(datasets))
        options = replace(data_options, data=root)
        jobs += plan_jobs(arguments.name, dataset, options, config, study.seeds, study.out)
    outcomes = run_jobs(jobs, study.threads)
    if outcomes is None:  # rank 0 writes the table
        return
    print(write_table(arguments.name, outcomes, study.out))
    if failure_count := sum(isinstance(outcome, str) for outcome in outcomes.values()):
        sys.exit(
            f"error: {failure_count} of {len(jobs)} runs failed; the same command retries them"
        )


def find_dataset_directory(dataset: str, root: Path | None, dataset_count: int) -> Path | None:
    if root and (root / dataset).is_dir():
        return root / dataset
    return None if dataset_count > 1 and dataset == "mnist" else root


if __name__ == "__main__":
    with exit_on_user_error():
        main()
