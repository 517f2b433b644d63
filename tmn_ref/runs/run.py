"""One run: a dataset's tasks in order, each scored and saved, in a directory that can resume."""

import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from ..checkpoint import read_checkpoint
from ..config import BUILTIN_ENCODERS, RUNTIME_FIELDS, Config, get_runtime_options, is_relocation
from ..data.datasets import load_dataset, split_for_validation
from ..data.directories import LogFn
from ..data.inputs import ImageReader, ImagesByClass, Splits, validate_task
from ..kernels.backend import Backend, get_triton_unavailable_reason, resolve_backend
from ..model import Model
from ..recipes import DATASET_OVERRIDES
from ..runtime import resolve_device
from .directory import (
    RunInputs,
    RunRecord,
    compute_checksum,
    compute_image_checksums,
    lock_output_directory,
    save_run,
    validate_output_directory,
    write_results,
)
from .metrics import (
    RESULTS_FORMAT_VERSION,
    Environment,
    Results,
    TaskResult,
    compute_average_accuracy,
    compute_forgetting,
    compute_loss_curves,
    evaluate_model,
    format_task_result,
    format_truncated_list,
)
from .options import DataOptions, split_into_tasks
from .paper_results import identify_protocol
lazy from .plots import write_missing_figures

PROGRESS_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining"


@dataclass(frozen=True)
class Run:
    """A run that has passed every check."""

    model: Model
    record: RunRecord
    data: Splits


def execute_run(
    dataset: str,
    options: DataOptions,
    config: Config,
    output_directory: Path,
    *,
    resume: bool = False,
    init: Path | None = None,
    quiet: bool = False,
) -> Results:
    """Train, or resume training, and return the contents of results.json."""
    validate_output_directory(output_directory, resume)
    root = options.data
    if dataset == "folder" and root and output_directory.resolve().is_relative_to(root.resolve()):
        raise ValueError(
            f"--out {output_directory} is inside --data, where it would become a class"
        )
    run = prepare_run(
        dataset, options, config, output_directory, init, discard_message if quiet else print
    )
    with lock_output_directory(output_directory, resume):
        if (output_directory / "model.pt").exists():
            run = resume_run(run, output_directory)
            # The order of a sum, and so its last bits, depend on the number of threads.
            torch.set_num_threads(run.record.results["environment"]["threads"])
        if not run.record.is_finished:
            learn_remaining_tasks(run, output_directory, quiet)
        results = run.record.results
        write_results(output_directory, results)
        write_missing_figures(output_directory, run.model, results, run.data.train | run.data.test)
    return results


def discard_message(message: str) -> None:
    pass


def load_data(
    dataset: str, options: DataOptions, reader: ImageReader, log: LogFn = discard_message
) -> Splits:
    data = load_dataset(dataset, options.data, reader, options.holdout, log)
    return split_for_validation(data) if options.validate else data


def apply_dataset_overrides(dataset: str, config: Config) -> Config:
    return Config(**DATASET_OVERRIDES.get((dataset, config.recipe), {}) | config.overrides)


def create_model(
    dataset: str,
    options: DataOptions,
    config: Config,
    log: LogFn = discard_message,
    model_class: type[Model] = Model,
) -> tuple[Model, Splits]:
    """An untrained model for a dataset, and its images."""
    config = apply_dataset_overrides(dataset, config)
    return model_class.from_data(config, partial(load_data, dataset, options, log=log))


def prepare_run(
    dataset: str,
    options: DataOptions,
    config: Config,
    directory: Path,
    init: Path | None = None,
    log: LogFn = discard_message,
) -> Run:
    """Load and validate everything. Nothing is written."""
    environment, init_checksums = describe_environment(config.device, config.backend), None
    if init:
        model = load_initial_model(init, config)
        data = load_data(dataset, options, model.build_reader(), log)
        weights = model.networks.discriminator.state_dict()
        init_checksums = {name: compute_checksum(x.cpu().numpy()) for name, x in weights.items()}
    elif config.encoder not in (None, *BUILTIN_ENCODERS) and (directory / "model.pt").exists():
        # The run's own revision and preprocessing, which can differ from a new model's.
        model = Model(apply_dataset_overrides(dataset, config).resolve(3, 32, 32))
        state = read_checkpoint(directory)
        model.encoder = Model.from_state(
            state, encoder=config.encoder, device=config.device
        ).encoder
        data = load_data(dataset, options, model.build_reader(), log)
    else:
        model, data = create_model(dataset, options, config, log)
    tasks = split_into_tasks(dataset, list(data.train), options)
    planned_tasks = tasks[: options.tasks]
    planned_images = {name: data.train[name] for task in planned_tasks for name in task}
    validate_task(model.classes, planned_images, model.config.min_class_size)
    if unknown := sorted(data.test.keys() - data.train.keys() - set(model.classes)):
        raise ValueError(f"these classes have test images but no training images: {unknown}")
    inputs = RunInputs(
        dataset=dataset,
        validate=options.validate,
        tasks=tasks,
        init_weights=init_checksums,
        training_images=compute_image_checksums(data.train),
        test_images=compute_image_checksums(data.test),
    )
    results = Results(
        format=RESULTS_FORMAT_VERSION,
        dataset=dataset,
        validate=options.validate,
        protocol=None if init else identify_protocol(dataset, options, tasks, data),
        config={},
        environment=environment,
        tasks=[],
    )
    return Run(model, RunRecord(inputs, list(config.overrides), len(planned_tasks), results), data)


def load_initial_model(init: Path, config: Config) -> Model:
    state = read_checkpoint(init)
    record = RunRecord.from_state(state)
    if record and init.is_dir() and not record.is_finished:
        raise ValueError(
            f"the run in --init {init} is not finished: --resume it, or give its model.pt"
        )
    model = Model.from_state(state, **config.overrides)
    model.tasks = [[str(label) for label in task] for task in model.tasks]  # like directory names
    if model.config.method == "joint":
        raise ValueError(f"--init {init} has method='joint', which needs all earlier images again")
    return model


def resume_run(requested: Run, directory: Path) -> Run:
    """The run in `directory`, if it has the settings and inputs of `requested`."""
    state = read_checkpoint(directory)
    record = RunRecord.from_state(state)
    if record is None:
        raise ValueError(
            f"{directory / 'model.pt'} was saved outside a run: use --init, not --resume"
        )
    # A setting that neither command gave keeps the value with which the run began.
    names = {*record.override_names, *requested.record.override_names} - set(RUNTIME_FIELDS)
    old, new = state["config"], asdict(requested.model.config)
    if is_relocation(old["encoder"], new["encoder"]):
        names.discard("encoder")
    changes = [f"{k} (was {old[k]}, now {new[k]})" for k in sorted(names) if old[k] != new[k]]
    changes += record.inputs.describe_changes(requested.record.inputs)
    if changes:
        raise ValueError(
            f"cannot resume {directory}: it differs in {format_truncated_list(changes, 5)}"
        )
    record.planned_task_count = requested.record.planned_task_count
    record.results["protocol"] = requested.record.results["protocol"]
    options = get_runtime_options(requested.model.config)
    options["encoder"] = new["encoder"] if is_relocation(old["encoder"], new["encoder"]) else None
    model = Model.from_state(state, **options)
    return Run(model, record, requested.data)


def select_task_images(model: Model, names: list[str], train: ImagesByClass) -> ImagesByClass:
    """Only joint training sees the earlier classes again."""
    earlier_names = model.classes if model.config.method == "joint" else []
    return {name: train[name] for name in earlier_names + names}


def learn_remaining_tasks(run: Run, directory: Path, quiet: bool) -> None:
    model, record, test = run.model, run.record, run.data.test
    results, task_count = record.results, record.planned_task_count
    results["environment"] = describe_environment(model.config.device, model.config.backend)
    finished, step_losses = results["tasks"], []
    if not quiet:
        print(describe_run(run), flush=True)

    def record_step(progress: float, losses: dict[str, float]) -> None:
        step_losses.append(losses)
        bar.update(min(task_count - 1e-9, len(finished) + progress) - bar.n)

    with tqdm(
        total=task_count,
        initial=len(finished),
        bar_format=PROGRESS_BAR_FORMAT,
        leave=False,
        disable=quiet or None,  # None hides it unless there is a terminal
        smoothing=0,
    ) as bar:
        for names in record.inputs.tasks[len(finished) : task_count]:
            bar.set_description_str(f"task {len(finished) + 1}/{task_count}")
            start = time.perf_counter()
            model.learn(select_task_images(model, names, run.data.train), record_step)
            seconds = time.perf_counter() - start
            if model.encoder.feature_dim:  # so that each test image is encoded once
                test.update(
                    {name: model.encode(test[name]) for name in test.keys() & model.classes}
                )
            scores, curves = evaluate_model(model, test), compute_loss_curves(step_losses)
            finished.append(TaskResult(classes=names, **scores, seconds=seconds, losses=curves))
            step_losses.clear()
            results["config"] = asdict(model.config)
            results["average_accuracy"] = compute_average_accuracy(results)
            results["forgetting"] = compute_forgetting(results)
            save_run(directory, model, record)
            if not quiet:
                bar.write(format_task_result(len(finished), task_count, finished[-1]))


def describe_environment(requested_device: str, backend: Backend) -> Environment:
    device = resolve_device(requested_device)
    return Environment(
        device=device.type,
        backend=resolve_backend(backend, device),
        torch=str(torch.__version__),
        threads=torch.get_num_threads(),
    )


def describe_run(run: Run) -> str:
    config, device, results = run.model.config, run.model.device, run.record.results
    task_count = run.record.planned_task_count - len(results["tasks"])
    backend = results["environment"]["backend"]
    text = f"{task_count} task{'s' * (task_count > 1)} with the {config.encoder} encoder"
    text += f", on {device.type}, with the {backend} backend"
    if config.backend == "auto" and backend == "torch":
        text += f" (not Triton: {get_triton_unavailable_reason(device)})"
    if max(map(len, run.data.train.values())) > config.class_images:
        text += (
            f"\nA larger class is subsampled to {config.class_images:,} images: see --class-images"
        )
    return text
