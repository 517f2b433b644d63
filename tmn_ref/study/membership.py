"""python -m tmn_ref.study.membership DATASET: how well a model reveals its training images.

Each attack scores training images and test images. Its AUC is 0.5 if it cannot tell them apart and
1 if it always can. The baseline is a plain classifier: the same D' and C, trained on all images.
"""

from pathlib import Path
from typing import get_args

import torch
import torch.nn.functional as F
from scipy.stats import mannwhitneyu
from torch import Tensor

from ..cli import Parser, exit_on_user_error
from ..config import Config
from ..data.inputs import ImagesByClass
from ..method.classifier import compute_max_probabilities
from ..model import Model
from ..runs.options import DataOptions, DatasetName, split_into_tasks
from ..runs.run import create_model

MAX_IMAGES_PER_CLASS = 500


def compute_attack_aucs(
    model: Model, members: ImagesByClass, nonmembers: ImagesByClass
) -> dict[str, float]:
    """The AUC of each attack. Of the stored matrices, the most revealing one counts."""
    member_scores, nonmember_scores = (compute_scores(model, x) for x in (members, nonmembers))
    aucs: dict[str, float] = {}
    for (attack, positives), (_, negatives) in zip(member_scores, nonmember_scores, strict=True):
        auc = mannwhitneyu(positives, negatives).statistic / (len(positives) * len(negatives))
        aucs[attack] = max(float(auc), aucs.get(attack, 0))
    return aucs


def compute_scores(model: Model, split: ImagesByClass) -> list[tuple[str, Tensor]]:
    """The probability of each image's label and, for features, its fit to each stored row space."""
    encoded = {name: model.encode(images[:MAX_IMAGES_PER_CLASS]) for name, images in split.items()}
    confidences = [
        compute_max_probabilities(model.compute_probabilities(images))[:, model.classes.index(name)]
        for name, images in encoded.items()
    ]
    scores = [("confidence", torch.cat(confidences))]
    if not model.encoder.feature_dim:
        return scores
    vectors = torch.cat([model.encoder.get_views(images)[0].cpu() for images in encoded.values()])
    state = model.get_state()
    for network_name, weights in state["networks"].items():
        scores.append(("row space", project_onto_rows(vectors, weights["backbone.hidden.weight"])))
        if (fisher := state["importance"][network_name].get("backbone.hidden.weight")) is not None:
            scores.append(("row space", project_onto_rows(vectors.square(), fisher)))
    if tasks := state["generator"]["tasks"]:
        layers = [
            [task["task_layers"][name].float() for name in ("output", "class_means")]
            for task in tasks
        ]
        fractions = [project_onto_rows(vectors, torch.cat(matrices)) for matrices in layers]
        scores.append(("row space", torch.stack(fractions).amax(0)))
    return scores


def project_onto_rows(vectors: Tensor, matrix: Tensor) -> Tensor:
    """The fraction of each vector's squared norm that lies in the row space of `matrix`."""
    rows = F.normalize(matrix.double(), eps=1e-300)
    _, singular_values, basis = torch.linalg.svd(rows, full_matrices=False)
    return (F.normalize(vectors.double()) @ basis[singular_values > 1e-5].T).square().sum(1)


def main(argv: list[str] | None = None) -> None:
    parser = Parser("study.membership", "DATASET", "Measure membership inference on a model.")
    parser.add_argument("dataset", choices=get_args(DatasetName))
    parser.add_argument("--data", type=Path, default=None)
    parser.add_argument("--steps", type=int, default=None)
    args = parser.parse_args(argv)
    options = DataOptions(data=args.data)
    for title, method in ("tmn_ref", "tmn"), ("plain classifier", "joint"):
        model, data = create_model(args.dataset, options, Config(method=method, steps=args.steps))
        tasks = split_into_tasks(args.dataset, list(data.train), options)
        for names in tasks if method == "tmn" else [list(data.train)]:
            model.learn({name: data.train[name] for name in names})
        for attack, auc in compute_attack_aucs(model, data.train, data.test).items():
            print(f"{title}, {attack}: AUC {auc:.3f}")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
