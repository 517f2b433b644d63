"""python -m tmn_ref.study.lda DATASET: the baseline that needs no generator.

Linear discriminant analysis keeps each class's mean and one running sum of products, so it learns
class by class and forgets nothing. Its shrinkage is chosen on held-out training images.
"""

from pathlib import Path
from typing import get_args

import torch

from ..cli import Parser, exit_on_user_error
from ..config import Config
from ..data.datasets import split_for_validation
from ..data.inputs import Splits
from ..runs.options import DataOptions, DatasetName
from ..runs.run import create_model

SHRINKAGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # times the mean variance


def compute_lda_accuracies(data: Splits, shrinkages: tuple[float, ...]) -> list[float]:
    """In percent, for each shrinkage, from encoded images. As in TMN, any flips are included."""
    class_means, scatter, sample_count = [], torch.zeros(()), 0
    for images in data.train.values():
        vectors = torch.tensor(images.views).float().flatten(0, 1)
        class_means.append(vectors.mean(0))
        vectors -= class_means[-1]
        scatter, sample_count = scatter + vectors.T @ vectors, sample_count + len(vectors)
    means, covariance, names = torch.stack(class_means), scatter / sample_count, list(data.train)
    vectors = torch.cat([torch.tensor(x.views).float().mean(1) for x in data.test.values()])
    labels = torch.cat([torch.full((len(x),), names.index(name)) for name, x in data.test.items()])
    accuracies = []
    for shrinkage in shrinkages:
        regularized = covariance.clone()
        regularized.diagonal().add_(shrinkage * covariance.diagonal().mean())
        weights = torch.cholesky_solve(means.T, torch.linalg.cholesky(regularized))
        scores = vectors @ weights - (means * weights.T).sum(1) / 2
        accuracies.append(100 * float((scores.argmax(1) == labels).float().mean()))
    return accuracies


def main(argv: list[str] | None = None) -> None:
    parser = Parser("study.lda", "DATASET", "Score LDA on the features that TMN would replay.")
    parser.add_argument("dataset", choices=get_args(DatasetName))
    parser.add_argument("--data", type=Path, default=None)
    parser.add_argument("--encoder", default="patches")
    args = parser.parse_args(argv)
    if args.encoder == "pixels":
        parser.error("--encoder must give features, got pixels")
    model, data = create_model(
        args.dataset, DataOptions(data=args.data), Config(encoder=args.encoder)
    )
    train, test = (
        {k: model.encode(x) for k, x in split.items()} for split in (data.train, data.test)
    )
    accuracies = compute_lda_accuracies(split_for_validation(Splits(train)), SHRINKAGES)
    _, shrinkage = max(zip(accuracies, SHRINKAGES, strict=True))
    (accuracy,) = compute_lda_accuracies(Splits(train, test), (shrinkage,))
    print(f"LDA on {args.encoder} features: {accuracy:.2f}%, at a shrinkage of {shrinkage}")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
