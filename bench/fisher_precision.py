"""python -m bench.fisher_precision DIR: the Fisher's error in bfloat16, beside its sampling error.

DIR has class directories of photographs. The model is pretrained, so timm downloads its weights.
"""

import argparse
from pathlib import Path

import timm
import torch
from torchvision.datasets import ImageFolder

from tmn_ref import fisher_diagonal

from .fisher import compute_errors
from .harness import DEVICE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--samples", type=int, default=256)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = timm.create_model(args.model, pretrained=True).to(DEVICE).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = ImageFolder(args.directory, transform)
    if len(dataset) < 2 * args.samples:
        parser.error(f"--samples {args.samples} needs twice as many images, got {len(dataset)}")
    indices = torch.randperm(len(dataset))[: 2 * args.samples].tolist()
    images = torch.stack([dataset[index][0] for index in indices]).to(DEVICE)
    with torch.no_grad():  # labels from the model's own probabilities give the true Fisher
        logits = torch.cat([model(batch) for batch in images.split(32)])
    labels = torch.distributions.Categorical(logits=logits).sample()
    first_half, second_half = zip(images.chunk(2), labels.chunk(2), strict=True)
    expected = fisher_diagonal(model, *first_half)
    estimates = {
        "bfloat16, the same samples": fisher_diagonal(
            model, *first_half, autocast_dtype=torch.bfloat16
        ),
        "float32, other samples": fisher_diagonal(model, *second_half),
    }
    for title, fisher in estimates.items():
        errors = compute_errors(fisher, expected)
        print(
            f"{title}: relative error {errors.median():.1%} in the median tensor, "
            f"{errors.max():.1%} at most; {len(fisher.general_path_names)} on the general path"
        )


if __name__ == "__main__":
    main()
