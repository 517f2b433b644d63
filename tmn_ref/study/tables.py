"""The paper's tables: their runs, divided over the ranks of torchrun, as Markdown and CSV."""

import csv
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure

from ..checkpoint import read_checkpoint, write_atomically
from ..cli import format_error
from ..config import Config
from ..migration import migrate_parameter_names
from ..model import Model
from ..runs import paper_results as paper
from ..runs.directory import is_run_finished
from ..runs.metrics import Results, compute_forgetting, get_score
from ..runs.options import DataOptions
from ..runs.plots import plot_curve, save_figure
from ..runs.run import execute_run, load_data, prepare_run, resume_run
from ..runtime import resolve_device
from .fisher_analysis import LayerStatistics, compare_critic_and_aux, compare_real_and_generated

VARIANTS: dict[str, dict[str, Any]] = {
    "joint": {"method": "joint"},
    "finetune": {"method": "finetune"},
    "dgmw-r": {"method": "dgmw", "exemplars": 20},
    "dgmw": {"method": "dgmw"},
    "no-ewc": {"consolidation": "none"},
    "aux-ewc": {"consolidate": "aux"},
    "classifier-ewc": {"consolidate": "classifier"},
    "classifier-si": {"consolidation": "si", "consolidate": "classifier"},
    "both-si": {"consolidation": "si"},
    "tmn": {},
    "one-task": {},
}
VARIANTS_BY_TABLE = {
    "table1": ["joint", "finetune", "dgmw-r", "dgmw", "tmn"],
    "table2": list(paper.TABLE2),
    "table3": ["one-task"],
    "table4": ["dgmw"],
    "table5": ["tmn"],
    "figure3": ["joint", "dgmw", "no-ewc", "tmn"],
}
ANALYSES = {"table3": compare_real_and_generated, "table4": compare_critic_and_aux}
RunsByVariant = dict[str, list[Results]]  # one for each seed
PREDICTOR_NAMES = {"aux_accuracy": "D'", "classifier_accuracy": "C", "accuracy": "output"}


@dataclass(frozen=True)
class Job:
    table: str
    dataset: str
    variant: str
    options: DataOptions
    config: Config
    directory: Path


Outcomes = dict[Job, Results | str]  # a job's results, or its error message


def plan_jobs(
    table: str, dataset: str, options: DataOptions, config: Config, seed_count: int, root: Path
) -> list[Job]:
    for name in "method", "consolidation", "consolidate", "exemplars":
        if (value := getattr(config, name)) != getattr(Config(), name):
            raise ValueError(f"--{name} is set by the table's variants, got {value}")
    if table == "table3":
        options = replace(options, tasks=1, classes_per_task=(10,))
    jobs = []
    for seed in range(config.seed, config.seed + seed_count):
        for variant in VARIANTS_BY_TABLE[table]:
            job_config = config.replace(seed=seed, **VARIANTS[variant])
            directory = root / dataset / variant / f"seed{seed}"
            jobs.append(Job(table, dataset, variant, options, job_config, directory))
    return jobs


def run_jobs(jobs: list[Job], thread_count: int) -> Outcomes | None:
    """Run this rank's jobs. Rank 0 returns every job's outcome, and the others None."""
    if resolve_device(jobs[0].config.device).type == "cuda":  # several ranks can use one GPU
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    for job in jobs:
        validate_existing_run(job)
    if not dist.is_available() or "WORLD_SIZE" not in os.environ:
        return {job: run_job(job, thread_count) for job in jobs}
    dist.init_process_group("gloo", timeout=timedelta(days=7))  # a rank may wait for a long run
    try:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        # Unfinished runs first, so that they are spread evenly. All ranks use rank 0's order.
        order = sorted(range(len(jobs)), key=lambda i: is_run_finished(jobs[i].directory))
        dist.broadcast_object_list(order)
        local_outcomes = {i: run_job(jobs[i], thread_count) for i in order[rank::world_size]}
        gathered: list[Any] = [None] * world_size
        dist.all_gather_object(gathered, local_outcomes)
    finally:
        dist.destroy_process_group()
    outcomes = {i: outcome for part in gathered for i, outcome in part.items()}
    return {job: outcomes[i] for i, job in enumerate(jobs)} if rank == 0 else None


def validate_existing_run(job: Job) -> None:
    """Raise before any training if the job's directory has a run with other settings or data."""
    try:
        read_checkpoint(job.directory)
    except OSError, ValueError:  # there is none, or `run_job` will report it as corrupt
        return
    resume_run(prepare_run(job.dataset, job.options, job.config, job.directory), job.directory)


def run_job(job: Job, thread_count: int) -> Results | str:
    torch.set_num_threads(thread_count)
    try:
        results = execute_run(
            job.dataset, job.options, job.config, job.directory, resume=True, quiet=True
        )
        if job.table in ANALYSES:
            results["layers"] = run_analysis(job, task_count=len(results["tasks"]))
    except Exception as error:  # one failed run must not stop the others
        print(f"failed: {job.directory}: {format_error(error)}", file=sys.stderr, flush=True)
        return format_error(error)
    print(f"done: {job.directory}", file=sys.stderr, flush=True)
    results["tasks"] = results["tasks"][: job.options.tasks]
    return results


def run_analysis(job: Job, task_count: int) -> LayerStatistics:
    """By the name of each parameter within the backbone. The result is cached in a file."""
    path = job.directory / f"{job.table}-after-{task_count}.json"
    if not path.exists():
        model = Model.from_state(read_checkpoint(job.directory), device=job.config.device)
        train = load_data(job.dataset, job.options, model.build_reader()).train
        write_atomically(path, json.dumps(ANALYSES[job.table](model, train)).encode())
    rows = migrate_parameter_names(json.loads(path.read_text()))
    return {name.removeprefix("backbone."): row for name, row in rows.items()}


class Cell(NamedTuple):
    row: str
    column: str
    values: list[float | None]  # ours, one for each seed
    paper_value: float | None = None


def write_table(name: str, outcomes: Outcomes, directory: Path) -> str:
    """Write NAME.md and NAME.csv, and NAME.png for the figure. Return the Markdown."""
    studies: dict[str, RunsByVariant] = defaultdict(dict)
    for job, outcome in outcomes.items():
        if not isinstance(outcome, str):
            studies[job.dataset].setdefault(job.variant, []).append(outcome)
    directory.mkdir(parents=True, exist_ok=True)
    paragraphs = [f"# {name}", "Ours: mean ± SEM over seeds. In brackets: quoted from the paper."]
    with (directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["dataset", "row", "column", "mean", "sem", "n", "paper"])
        for dataset, runs in studies.items():
            first = next(iter(runs.values()))[0]
            cells = list(iterate_cells(name, dataset, runs))
            if not paper.is_comparable_to_paper(first):
                cells = [cell._replace(paper_value=None) for cell in cells if cell.values]
            for row, column, values, paper_value in cells:
                writer.writerow([dataset, row, column, *compute_mean_and_sem(values), paper_value])
            config, environment = first["config"], first["environment"]
            paragraphs += [
                f"## {dataset}" + (" (a copy)" if first["protocol"] == "copy" else ""),
                f"{config['recipe']} recipe, replaying {config.get('encoder', 'pixels')}, "
                f"{config['steps']} steps a task, on "
                f"{environment['device']} with torch {environment['torch']}.",
                format_markdown(cells, 4 if name in ("table3", "table4") else 2),
            ]
    if name == "figure3" and studies:
        save_figure(plot_accuracy_curves(studies), directory / "figure3.png")
    for job, outcome in outcomes.items():
        if isinstance(outcome, str):
            paragraphs.append(f"Failed: `{job.directory}`: {outcome}")
    (directory / f"{name}.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    return "\n\n".join(paragraphs)


def compute_mean_and_sem(values: list[float | None]) -> tuple[float | None, float | None, int]:
    """Also returns the number of values that are not None."""
    known = [value for value in values if value is not None]
    mean = statistics.mean(known) if known else None
    return mean, statistics.stdev(known) / len(known) ** 0.5 if known[1:] else None, len(known)


def iterate_cells(name: str, dataset: str, runs_by_variant: RunsByVariant) -> Iterator[Cell]:
    runs = next(iter(runs_by_variant.values()))
    if name in ("table3", "table4"):
        for layer, columns in runs[0]["layers"].items():
            quoted = paper.TABLE4.get(dataset, {}).get(layer, ()) if name == "table4" else ()
            paper_values = dict(zip(columns, quoted, strict=False))
            for column in columns:
                values: list[float | None] = [run["layers"][layer][column] for run in runs]
                yield Cell(layer, column, values, paper_values.get(column))
    elif name == "table5":
        for key, row in PREDICTOR_NAMES.items():
            yield from iterate_accuracy_cells(row, dataset, runs, key, paper.TABLE5[key])
    elif name == "figure3":
        for variant, runs in runs_by_variant.items():
            for key, title in ("accuracy", "top-1"), ("top5", "top-5"):
                for class_count in (task["classes_seen"] for task in runs[0]["tasks"]):
                    values = [get_score(run, class_count, key) for run in runs]
                    yield Cell(f"{variant}, {title}", f"A{class_count}", values)
    else:
        table = paper.TABLE1 if name == "table1" else paper.TABLE2
        for variant, runs in runs_by_variant.items():
            # Table 2 has no MNIST column; Table 1 has those of its rows that the two share.
            paper_row = paper.TABLE1.get(variant, {}) | table.get(variant, {})
            yield from iterate_accuracy_cells(variant, dataset, runs, "accuracy", paper_row)
            yield Cell(variant, "forgetting", [compute_forgetting(run) for run in runs])
        for method, paper_row in paper.TABLE1.items():
            if name == "table1" and method not in runs_by_variant and dataset in paper_row:
                row = f"{method} (quoted)"
                yield from iterate_accuracy_cells(row, dataset, [], "accuracy", paper_row)


def iterate_accuracy_cells(
    row: str, dataset: str, runs: list[Results], key: str, paper_row: paper.PaperRow
) -> Iterator[Cell]:
    """At the paper's two class counts, and at the last task's if that is another."""
    reported_counts = paper.REPORTED_CLASS_COUNTS.get(dataset, ())
    paper_values = dict(zip(reported_counts, paper_row.get(dataset, ()), strict=False))
    for class_count in sorted(
        {*reported_counts, *(run["tasks"][-1]["classes_seen"] for run in runs)}
    ):
        values = [get_score(run, class_count, key) for run in runs]
        yield Cell(row, f"A{class_count}", values, paper_values.get(class_count))


def format_markdown(cells: list[Cell], digits: int) -> str:
    columns = [*dict.fromkeys(cell.column for cell in cells), "n"]
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for cell in cells:
        mean, sem, _ = compute_mean_and_sem(cell.values)
        parts = {"{}": mean, "± {}": sem, "({})": cell.paper_value}
        texts = [
            template.format(f"{x:.{digits}f}") for template, x in parts.items() if x is not None
        ]
        rows[cell.row] |= {cell.column: " ".join(texts), "n": str(len(cell.values))}
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(row.get(key) or "–" for key in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_accuracy_curves(studies: dict[str, RunsByVariant]) -> Figure:
    figure = Figure((10, 4 * len(studies)))
    grid = figure.subplots(len(studies), 2, squeeze=False)
    for pair, (dataset, runs_by_variant) in zip(grid, studies.items(), strict=True):
        for axes, key in zip(pair, ("accuracy", "top5"), strict=True):
            axes.set_title(dataset)
            for variant, runs in runs_by_variant.items():
                plot_curve(axes, [run["tasks"] for run in runs], key, variant)
    return figure
