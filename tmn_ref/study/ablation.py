"""python -m tmn_ref.study.ablation: the tuned recipe without one of its parts at a time.

Scores are on held-out training images. A second call trains only the missing runs.
"""

import json
import re
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

import torch
from torch import Tensor

from ..checkpoint import write_atomically
from ..cli import Parser, exit_on_user_error
from ..config import Config, ResolvedConfig
from ..method.generator import GrowingGenerator
from ..method.replay import ReplaySet
from ..method.task import Networks
from ..model import Model
from ..runs.directory import compute_image_checksums
from ..runs.metrics import Scores, evaluate_model
from ..runs.options import DataOptions, DatasetName, split_into_tasks
from ..runs.run import create_model, select_task_images
from .tables import Cell, format_markdown


class UngatedGenerator(GrowingGenerator):
    def grow(self) -> list[Tensor]:
        return [torch.zeros_like(mask) for mask in super().grow()]


class FixedSizeGenerator(GrowingGenerator):
    def has_free_capacity(self, is_frozen: Tensor, required_count: int) -> bool:
        return True


class UncachedReplaySet(ReplaySet):
    def generate_missing_samples(self, generator: GrowingGenerator, config: ResolvedConfig) -> Self:
        return ReplaySet.generate_missing_samples(replace(self, task_count=0), generator, config)


class UngatedModel(Model):
    """Cached images would hide that its generator forgets."""

    def build_networks(self) -> Networks:
        networks = super().build_networks()
        generator = UngatedGenerator(networks.generator.architecture, self.device)
        return replace(networks, generator=generator, replay_set=UncachedReplaySet())


class FixedSizeModel(Model):
    def build_networks(self) -> Networks:
        networks = super().build_networks()
        generator = FixedSizeGenerator(networks.generator.architecture, self.device)
        return replace(networks, generator=generator)


VARIANTS: dict[str, dict[str, Any]] = {
    "tuned": {},
    # G then has only the critic, which needs the paper's learning rate and sparsity.
    "no reconstruction": {"reconstruction": 0.0, "critic_weight": 1.0, "sparsity": 0.1},
    "no reconstruction-only steps": {"redraws": 0},
    "z from N(0, I)": {"modes": 0},
    "no rarity": {"rarity": 0.0},
    "dcgan backbone": {"backbone": "dcgan"},
    "no classifier phase": {"closing": 0.0, "critic_pace": 1.0},
    "full learning rates for D and D'": {"critic_pace": 1.0},
    "no affine transforms": {"augment": 0.0},
    "no noise": {"noise": 0.0},
    "no smoothing": {"smoothing": 0.0},
    "no labels for C": {"label_share": 0.0},
    "no decay": {"decay": 0.0},
    "no critic": {"critic_weight": 0.0},
    "no sparsity (eq. 9)": {"sparsity": 0.0},
    "no consolidation": {"consolidation": "none"},
    "no consolidation or C": {"method": "dgmw"},
    "no gate (eq. 7)": {},
    "no growth": {},
}
# No user should disable these two, so they have no setting.
MODEL_CLASSES = {"no gate (eq. 7)": UngatedModel, "no growth": FixedSizeModel}


def score_variant(
    name: str, dataset: str, options: DataOptions, config: Config, directory: Path
) -> Scores:
    """Train a variant, unless `directory` has its scores for the same settings and images."""
    config, model_class = config.replace(**VARIANTS[name]), MODEL_CLASSES.get(name, Model)
    model, data = create_model(dataset, options, config, model_class=model_class)
    checksum = zlib.crc32(repr((model.config, compute_image_checksums(data.train))).encode())
    path = directory / f"{re.sub(r'\W+', '-', name)}-seed{config.seed}-{checksum:08x}.json"
    if not path.exists():
        for names in split_into_tasks(dataset, list(data.train), options):
            model.learn(select_task_images(model, names, data.train))
        write_atomically(path, json.dumps(evaluate_model(model, data.test)).encode())
    return json.loads(path.read_text())


def main(argv: list[str] | None = None) -> None:
    parser = Parser("study.ablation", "--out DIR", "Remove one part of the recipe at a time.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dataset", choices=get_args(DatasetName), default="mnist")
    parser.add_argument("--data", type=Path, default=None)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    options, columns = DataOptions(data=args.data, validate=True), defaultdict(list)
    for name in VARIANTS:
        for seed in args.seeds:
            config = Config(steps=args.steps, seed=seed)
            scores = score_variant(name, args.dataset, options, config, args.out)
            columns[name, f"A{scores['classes_seen']}"].append(scores["accuracy"])
            columns[name, "G, 1000 weights"].append(scores["generator_parameters"] / 1000)
    print(format_markdown([Cell(*key, values) for key, values in columns.items()], 2))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
