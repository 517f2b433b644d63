"""Learning one task: the paper's figure 2."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..config import ResolvedConfig
from ..runtime import Losses, run_steps
from .classifier import Classifier, distillation_loss
from .consolidation import ImportanceFn, build_classifier_optimizers, update_importance
from .discriminator import Discriminator, aux_loss, critic_loss
from .generator import (
    GAN_BETAS,
    GrowingGenerator,
    Prior,
    StandardNormal,
    build_generator_optimizer,
    compute_mask_scales,
    generator_loss,
)
from .replay import ClassBalancedBuffer, ReplaySet, sample_with_generated
lazy from ..optim import ConsolidatedAdam, Schedule, compute_linear_decay


@dataclass
class Networks:
    """Everything that passes from one task to the next."""

    generator: GrowingGenerator  # G
    discriminator: Discriminator  # D and D'
    classifier: Classifier | None  # C. DGMw, the paper's baseline, has none.
    replay_set: ReplaySet = field(default_factory=ReplaySet)  # Ŝ

    @property
    def classifiers(self) -> dict[str, Classifier]:
        """D' as "aux", and C as "classifier". Their losses and optimizers have the same keys."""
        if self.classifier is None:
            return {"aux": self.discriminator}
        return {"aux": self.discriminator, "classifier": self.classifier}

    def add_classes(self, count: int) -> None:
        for network in self.classifiers.values():
            network.head.add_outputs(count)

    def copy_for_training(self) -> Networks:
        G, D, C = copy.deepcopy((self.generator, self.discriminator, self.classifier))
        return Networks(G, D.train(), C and C.train(), self.replay_set)  # a ReplaySet is immutable


def learn_task(
    networks: Networks,
    real_data: ClassBalancedBuffer,
    config: ResolvedConfig,
    importance_fn: ImportanceFn | None = None,
) -> Iterator[Losses]:
    """Learn one task, and yield each step's losses. Call `networks.add_classes` first.

    `real_data` is S_t, with one group for each class, in ascending order of the labels. The task
    is finished only when the iterator is exhausted.
    """
    generator, classifiers = networks.generator, networks.classifiers

    # 1. Replay: G generates the earlier classes, which join the real samples in S'.
    networks.replay_set = networks.replay_set.generate_missing_samples(generator, config)
    mixed_data = ClassBalancedBuffer(networks.replay_set.get_groups() + real_data.get_groups())

    # 2. Grow G, and train all networks.
    schedule = Schedule(build_schedule_table(config), generator.device)
    optimizers = build_classifier_optimizers(classifiers, schedule, config)
    prior = StandardNormal(config.latent)
    trainer = Trainer(networks, real_data, mixed_data, prior, optimizers, schedule, config)
    yield from run_steps(trainer.step, config.steps, generator.device, config)

    # 3. Freeze the weights under G's masks.
    generator.finalize_task(trainer.G, real_data.group_sizes)

    # 4. Consolidate D' and C, on S_t. Eq. 6 has S', but its text says the training data.
    task_count = len(generator.tasks)
    update_importance(classifiers, optimizers, real_data, task_count, config, importance_fn)


def build_schedule_table(config: ResolvedConfig) -> dict[str, Tensor]:
    """For each step: the learning rate of each optimizer, and the mask scale s."""
    lr_factors = compute_linear_decay(config.steps, config.decay)
    return {
        "generator": config.generator_lr * lr_factors,
        "critic": config.critic_weight * config.lr * lr_factors,
        "aux": config.lr * lr_factors,
        "classifier": config.lr * lr_factors,
        "mask_scale": compute_mask_scales(config.steps),
    }


class Trainer:
    """The training step of one task. Constructing it grows G.

    Each `schedule[name]` is a 0-d tensor that `schedule.advance` overwrites. `step_on_loss` runs
    the backward pass for that optimizer's parameters alone, and updates them.
    """

    def __init__(
        self,
        networks: Networks,
        real_data: ClassBalancedBuffer,
        mixed_data: ClassBalancedBuffer,
        prior: Prior,
        classifier_optimizers: dict[str, ConsolidatedAdam],
        schedule: Schedule,
        config: ResolvedConfig,
    ) -> None:
        self.real_data, self.mixed_data = real_data, mixed_data  # S_t and S'
        self.schedule, self.config = schedule, config
        self.D, self.C = networks.discriminator, networks.classifier
        frozen_masks = networks.generator.grow()
        self.G = networks.generator.create_task_generator(real_data.group_labels, prior)
        self.G.mask_scale = schedule["mask_scale"]

        self.classifier_optimizers = classifier_optimizers
        self.generator_optimizer = build_generator_optimizer(
            self.G, frozen_masks, schedule["generator"], config
        )
        # The backbone has two optimizers: this and that of D'. Eq. 3 has no consolidation
        # penalty, so this one is never given an importance, and is a plain Adam.
        self.critic_optimizer = ConsolidatedAdam(
            self.D.parameters(), schedule["critic"], GAN_BETAS, backend=config.backend
        )

    def step(self) -> Losses:
        self.schedule.advance()
        losses = {"critic": self.train_critic()}
        losses |= self.train_classifiers()
        losses["generator"] = self.train_generator()
        return losses

    def train_critic(self) -> Tensor:
        """Eq. 3, several times for each step of G, as in WGAN-GP.

        Eq. 3 has S', but section 3.2 says S_t, the only real samples.
        """
        with torch.no_grad():
            fakes, _ = self.G.sample(self.config.critic_steps * self.config.critic_batch)
        for fake in fakes.split(self.config.critic_batch):
            real, _ = self.real_data.sample(self.config.critic_batch)
            loss = critic_loss(self.D, real, fake, self.config.gradient_penalty)
            self.critic_optimizer.step_on_loss(loss)
        return loss.detach()

    def train_classifiers(self) -> Losses:
        """Eq. 1 and 4 on one batch of S'. The optimizers add the penalties."""
        samples, labels = sample_with_generated(
            self.mixed_data, self.G, self.config.batch, self.config.generated_share
        )
        aux_logits = self.D(samples)  # `forward` is D'
        losses = {"aux": aux_loss(aux_logits, labels)}
        if self.C is not None:
            losses["classifier"] = distillation_loss(self.C(samples), aux_logits)
        optimizers = self.classifier_optimizers
        return {name: optimizers[name].step_on_loss(loss) for name, loss in losses.items()}

    def train_generator(self) -> Tensor:
        """Eq. 8. The optimizer adds R_M (eq. 9), and leaves the frozen weights as they are (eq. 7).

        The paper samples c from all classes. The earlier ones are frozen, and give no gradient.
        """
        fake, labels = self.G.sample(self.config.batch)
        scores, aux_logits = self.D.score_and_classify(fake)
        loss = generator_loss(scores, aux_logits, labels, self.config.label_weight)
        return self.generator_optimizer.step_on_loss(loss)
