"""python -m tmn_ref.study.pictures: the figure in the README, from real runs on MNIST."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..cli import Parser, exit_on_user_error
from ..config import Config
from ..runs.metrics import evaluate_model
from ..runs.options import DataOptions
from ..runs.plots import plot_curve, plot_image_grid, save_figure
from ..runs.run import create_model, select_task_images

METHODS = {"joint training": "joint", "TMN": "tmn", "fine-tuning": "finetune"}


def main(argv: list[str] | None = None) -> None:
    description = "Train TMN and its two bounds, and plot the generator's growth and samples."
    parser = Parser("study.pictures", "", description)
    parser.add_argument("--out", type=Path, default=Path("docs/learning.png"))
    parser.add_argument("--steps", type=int, default=80)
    args = parser.parse_args(argv)
    figure = Figure((13, 3.8), layout="constrained")
    accuracy_axes, weight_axes, sample_axes = figure.subplots(1, 3, width_ratios=(1, 1, 0.8))
    frozen_counts, weight_counts, samples = [], [], []
    for name, method in METHODS.items():
        model, data = create_model("mnist", DataOptions(), Config(steps=args.steps, method=method))
        scores = []
        for digit in data.train:
            model.learn(select_task_images(model, [digit], data.train))
            scores.append(evaluate_model(model, data.test))
            if method == "tmn":
                masks = model.networks.generator.get_frozen_masks()
                frozen_counts.append(sum(int(mask.sum()) for mask in masks) / 1000)
                weight_counts.append(sum(mask.numel() for mask in masks) / 1000)
                samples.append(model.sample("0", 10))
        plot_curve(accuracy_axes, [scores], "accuracy", name)
    accuracy_axes.set_title("Old classes are kept")
    tasks = np.arange(1, len(weight_counts) + 1)
    weight_axes.bar(tasks, weight_counts, color="0.85", label="free")
    weight_axes.bar(tasks, frozen_counts, color="C1", label="frozen by this task")
    weight_axes.bar(tasks, [0, *frozen_counts[:-1]], color="C0", label="frozen by earlier tasks")
    weight_axes.set(title="G freezes weights and grows", xlabel="after task", xticks=tasks)
    weight_axes.set_ylabel("shared weights, thousands")
    weight_axes.legend()
    plot_image_grid(sample_axes, samples, list(tasks))
    sample_axes.set(title="Class 0's samples never change", ylabel="after task")
    save_figure(figure, args.out)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
