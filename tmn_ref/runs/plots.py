"""The figures in a run's directory."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..checkpoint import write_atomically
from ..data.inputs import ImagesByClass, Label
from ..model import Model
from ..runtime import isolate_torch_state
from ..tuned.features import GeneratedFeatureBuffer
from .metrics import Results, TaskResult


def write_missing_figures(
    directory: Path, model: Model, results: Results, real: ImagesByClass
) -> None:
    plot_functions: dict[str, Callable[[], Figure]] = {
        "accuracy.png": partial(plot_accuracy, results["tasks"]),
        "matrix.png": partial(plot_accuracy_matrix, results["tasks"]),
        "losses.png": partial(plot_losses, results["tasks"]),
    }
    if model.config.has_generator and (feature_dim := model.encoder.feature_dim):
        plot_functions["features.png"] = partial(plot_features, model, real, feature_dim)
    elif labels := get_displayable_labels(model):
        plot_functions["samples.png"] = partial(plot_samples, model, labels[-50:])
    for name, plot in plot_functions.items():
        if not (directory / name).exists():
            save_figure(plot(), directory / name)


def plot_accuracy(tasks: list[TaskResult]) -> Figure:
    figure = Figure((6, 4))
    axes = figure.add_subplot()
    for key, name in ("aux_accuracy", "D'"), ("classifier_accuracy", "C"), ("accuracy", "combined"):
        plot_curve(axes, [tasks], key, name)
    return figure


def plot_losses(tasks: list[TaskResult]) -> Figure:
    titles = {"generator": "G", "critic": "D", "aux": "D'", "classifier": "C"}
    figure = Figure((8, 7))
    panels = figure.subplots(len(titles), sharex=True)
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for index, task in enumerate(tasks):
            curve = np.array(task.get("losses", {}).get(name, []), dtype=float)
            axes.plot(index + (np.arange(len(curve)) + 0.5) / max(1, len(curve)), curve, c="C0")
        axes.set_ylabel(f"loss of {title}")
    panels[-1].set_xlabel("tasks done")
    return figure


def plot_accuracy_matrix(tasks: list[TaskResult]) -> Figure:
    rows = [task["task_accuracies"] for task in tasks]
    task_count = len(rows[-1])
    matrix = np.array([row + [None] * (task_count - len(row)) for row in rows], dtype=float)
    figure = Figure((6.4, 5))
    axes = figure.add_subplot(xlabel="task tested", ylabel="after learning task")
    first_task = task_count - len(rows) + 1  # over 1 with --init
    extent = (0.5, task_count + 0.5, task_count + 0.5, first_task - 0.5)
    figure.colorbar(axes.imshow(matrix, vmin=0, vmax=100, extent=extent), label="accuracy (%)")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for (row, column), value in np.ndenumerate(matrix):
        if task_count <= 12 and not np.isnan(value):
            x, y, color = column + 1, row + first_task, "black" if value > 60 else "white"
            axes.text(x, y, f"{value:.1f}", ha="center", va="center", size=7, color=color)
    return figure


def get_displayable_labels(model: Model) -> list[Label]:
    """G's classes, except any that an earlier run learned from fewer than `blend` images."""
    counts = [
        item for task in model.networks.generator.tasks for item in task.sample_counts.items()
    ]
    indices = {i for i, _ in counts} - {i for i, count in counts if count < model.config.blend}
    return [model.classes[index] for index in sorted(indices)]


def plot_samples(model: Model, labels: list[Label]) -> Figure:
    figure = Figure((8, 0.6 + 0.42 * len(labels)))
    plot_image_grid(figure.add_subplot(), [model.sample(label, 16) for label in labels], labels)
    return figure


def plot_features(model: Model, real: ImagesByClass, feature_dim: int) -> Figure:
    """The newest classes' features, in the plane that separates their means most.

    Real features appear only as ellipses: a point would identify its image.
    """
    names = [name for name in model.classes if name in real][-10:]
    generator, noise_scale = model.networks.generator, model.config.residual_noise
    with isolate_torch_state(model.device):
        real_vectors = [
            model.encoder.get_views(model.encode(real[name][:150]))[0] for name in names
        ]
        buffer = GeneratedFeatureBuffer(generator, [], feature_dim, 4096, noise_scale)
    groups = dict(buffer.get_groups())
    generated = [groups[model.classes.index(name)][:150].float() for name in names]
    points = torch.stack([x.mean(0) for x in generated]) if len(names) > 2 else torch.cat(generated)
    plane = torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[:2].T
    figure = Figure((8, 5.5))
    axes = figure.add_subplot(title="replayed features (points), and real ones (2σ ellipses)")
    for index, name in enumerate(names):
        x, y = (generated[index] @ plane).cpu().T
        axes.scatter(x, y, s=8, alpha=0.6, color=f"C{index}", label=f" {format_label(name)}")
        if len(real_vectors[index]) >= max(3, model.config.blend):
            axes.plot(*compute_ellipse((real_vectors[index] @ plane).cpu()), color=f"C{index}")
    axes.set(xticks=[], yticks=[])
    for text in axes.legend(loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
        text.set_parse_math(False)
    return figure


def compute_ellipse(points: torch.Tensor) -> torch.Tensor:
    """(2, 65): the contour at two standard deviations of `points`, (N, 2)."""
    variances, axes = torch.linalg.eigh(points.T.cov())
    angles = torch.linspace(0, 2 * torch.pi, 65)
    circle = torch.stack([angles.cos(), angles.sin()])
    return points.mean(0)[:, None] + 2 * (axes * variances.clamp(min=0).sqrt()) @ circle


def plot_curve(axes: Axes, runs: list[list[Any]], key: str, name: str) -> None:
    """The mean of one score over several runs' tasks, against the number of classes."""
    scores = np.array([[task[key] for task in tasks] for tasks in runs], dtype=float)
    if not np.isnan(scores).all():
        class_counts = [task["classes_seen"] for task in runs[0]]
        axes.plot(class_counts, scores.mean(0), marker="o", markersize=4, label=name)
        axes.legend()
    axes.set(xlabel="classes seen", ylabel=f"{'top-5 ' * (key == 'top5')}accuracy (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)


def plot_image_grid(axes: Axes, rows: list[np.ndarray], labels: list[Label]) -> None:
    """A labeled row for each array of images."""
    axes.imshow(np.vstack([np.hstack(list(row)) for row in rows]), cmap="gray", vmin=0, vmax=255)
    positions = rows[0].shape[1] * (np.arange(len(rows)) + 0.5)
    axes.set_yticks(positions, [format_label(label) for label in labels], parse_math=False)
    axes.set_xticks([])


def format_label(label: Label) -> str:
    """Short enough for an axis, and without the bytes of a file name that is not valid Unicode."""
    return str(label).encode(errors="replace").decode()[:24]


def save_figure(figure: Figure, path: Path) -> None:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # a script the font lacks
        figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    write_atomically(path, buffer.getvalue())
