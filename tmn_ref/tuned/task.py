"""One task with our additions: the paper's step with other losses, then a classifier phase."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ResolvedConfig
from ..method.classifier import Classifier, distillation_loss
from ..method.consolidation import ImportanceFn, build_classifier_optimizers, update_importance
from ..method.generator import Prior, StandardNormal, TaskGenerator, generator_loss
from ..method.replay import ClassBalancedBuffer, LabeledSamples, sample_with_generated
from ..method.task import Networks, Trainer, build_schedule_table
from ..privacy import IMAGES_PER_DIRECTION
from ..runtime import Losses, autocast_bf16, run_steps
from .augmentation import augment_images
from .features import GeneratedFeatureBuffer, fit_feature_statistics, solve_output_layer
from .prior import compute_principal_codes, fit_mixture
lazy from ..optim import ConsolidatedAdam, Schedule, compute_linear_decay

AUX_BATCH_SIZE = 16  # of D', before the classifier phase
MIN_CLASSIFIER_PHASE_FRACTION = 0.15  # of its full length
MIN_STEPS_FOR_FEW_CLASSES = 100
Targets = tuple[ClassBalancedBuffer, Tensor | None, Prior]  # what G trains on, its z, and the prior


@dataclass(frozen=True)
class StepCounts:
    """The number of steps in each phase of a task."""

    adversarial: int  # each is followed by `config.redraws` reconstruction steps
    classifier: int


def compute_step_counts(config: ResolvedConfig, class_count: int, image_count: int) -> StepCounts:
    """Joint training and fine-tuning have no generator, and spend all steps on D' and C."""
    full_count = config.steps * config.closing
    class_factor = max(
        class_count / max(1, config.closing_classes), MIN_STEPS_FOR_FEW_CLASSES / max(1, full_count)
    )
    factor = min(1, image_count / max(1, config.closing_images)) * min(1, class_factor)
    classifier_count = math.ceil(full_count * max(MIN_CLASSIFIER_PHASE_FRACTION, factor))
    if config.has_generator:
        reconstruction_count = config.redraws if config.reconstruction else 0
        adversarial_count = math.ceil(config.steps / (1 + reconstruction_count))
    else:
        adversarial_count, classifier_count = 0, classifier_count + config.steps
    return StepCounts(adversarial_count, classifier_count if class_count > 1 else 0)


def build_tuned_schedule_table(counts: StepCounts, config: ResolvedConfig) -> dict[str, Tensor]:
    """The paper's schedule, with the learning rates of D' and C continued through both phases."""
    first, second = counts.adversarial, counts.classifier
    paper_table = build_schedule_table(replace(config, steps=first))
    table = {name: F.pad(column, (0, second)) for name, column in paper_table.items()}
    phase_factors = torch.cat([torch.full((first,), config.critic_pace), torch.ones(second)])
    table["critic"] *= config.critic_pace
    table["aux"] = config.lr * phase_factors * compute_linear_decay(first + second, config.decay)
    if second:
        learning_rates = config.lr * compute_linear_decay(second, config.decay)
        warmup_factors = compute_linear_decay(second, config.warm_up).flip(0)
        table["aux"][first:] *= warmup_factors
        table["classifier"] = F.pad(learning_rates * warmup_factors, (first, 0))
    return table


def learn_task(
    networks: Networks,
    real_data: ClassBalancedBuffer | None,
    counts: StepCounts,
    config: ResolvedConfig,
    importance_fn: ImportanceFn | None = None,
) -> Iterator[Losses]:
    """Like the paper's `learn_task`. `real_data` holds what `config.encoder` gives.

    If it is None, only D' and C train, on the classes that G has.
    """
    if not (counts.adversarial or counts.classifier):
        return
    generator, classifiers = networks.generator, networks.classifiers
    strategy = select_strategy(networks, config)
    schedule = Schedule(build_tuned_schedule_table(counts, config), generator.device)
    optimizers = build_classifier_optimizers(classifiers, schedule, config)
    hide_real = config.all_generated and config.has_generator and strategy.must_hide_real()

    # 1. The adversarial phase trains G.
    data = real_data
    if counts.adversarial and real_data is not None:
        data, codes, prior = strategy.prepare_targets(real_data)
        mixed_data = strategy.build_buffer(data.get_groups())
        step_config = replace(config, generated_share=1.0) if hide_real else config
        trainer = TunedTrainer(
            networks, data, mixed_data, prior, optimizers, schedule, step_config, codes=codes
        )
        strategy.initialize_generator(trainer.G, data)
        yield from run_steps(trainer.step, counts.adversarial, generator.device, config)
        generator.finalize_task(trainer.G, real_data.group_sizes)
        del trainer, mixed_data
        strategy.finalize_generator(generator.build_replay_generator(generator.tasks[-1]))

    # 2. The classifier phase trains D' and C on S', which now has this task's generated samples.
    if counts.classifier:
        real_groups = [] if hide_real or data is None else data.get_groups()
        yield from run_classifier_phase(
            strategy, real_groups, optimizers, schedule, counts.classifier
        )

    # 3. Consolidate on G's samples, since a Fisher can reveal the samples behind it.
    if generator.tasks and config.consolidation != "none":
        samples, task_count = strategy.build_fisher_buffer(), len(generator.tasks)
        update_importance(classifiers, optimizers, samples, task_count, config, importance_fn)


def run_classifier_phase(
    strategy: PixelStrategy | FeatureStrategy,
    real_groups: list[LabeledSamples],
    optimizers: dict[str, ConsolidatedAdam],
    schedule: Schedule,
    step_count: int,
) -> Iterator[Losses]:
    networks, config = strategy.networks, strategy.config
    buffer = strategy.build_buffer(real_groups)

    def step() -> Losses:
        schedule.advance()
        return step_classifiers(
            networks.classifiers, optimizers, *buffer.sample(config.batch), config
        )

    for index, losses in enumerate(run_steps(step, step_count, networks.generator.device, config)):
        yield losses
        strategy.refresh_buffer(buffer, used_batch_count=index + 1)


def step_classifiers(
    classifiers: dict[str, Classifier],
    optimizers: dict[str, ConsolidatedAdam],
    samples: Tensor,
    labels: Tensor,
    config: ResolvedConfig,
) -> Losses:
    """Eq. 1 and 4 on an augmented batch, with smoothed labels for both networks."""
    samples = augment_images(samples, config)
    logits = {name: network(samples).float() for name, network in classifiers.items()}
    losses = {
        name: F.cross_entropy(logits[name], labels, label_smoothing=config.smoothing)
        for name in classifiers
    }
    if "classifier" in classifiers:
        distillation = distillation_loss(logits["classifier"], logits["aux"])
        losses["classifier"] = distillation.lerp(losses["classifier"], config.label_share)
    return {name: optimizers[name].step_on_loss(loss) for name, loss in losses.items()}


class TunedTrainer(Trainer):
    """The paper's step. Given `codes`, the z of each real sample, G also reconstructs those."""

    def __init__(self, networks: Networks, *arguments: Any, codes: Tensor | None) -> None:
        super().__init__(networks, *arguments)
        self.codes = codes
        self.classifiers, self.batch_size = networks.classifiers, self.config.batch
        if self.config.closing:  # C trains only in that phase, and D' just enough to train G
            self.classifiers = {"aux": self.D}
            self.batch_size = min(self.batch_size, AUX_BATCH_SIZE)

    def train_classifiers(self) -> Losses:
        config = self.config
        batch = sample_with_generated(
            self.mixed_data, self.G, self.batch_size, config.generated_share
        )
        return step_classifiers(self.classifiers, self.classifier_optimizers, *batch, config)

    def train_generator(self) -> Tensor:
        """One step on the reconstruction loss plus eq. 8, then some on the first alone."""
        if self.codes is None:
            return super().train_generator()
        loss, fake, labels = self.compute_reconstruction_loss(self.codes)
        count = self.config.critic_batch  # D is the costly part, and gives the weaker signal
        scores, aux_logits = self.D.score_and_classify(fake[:count])
        loss = loss + generator_loss(scores, aux_logits, labels[:count], self.config.label_weight)
        self.generator_optimizer.step_on_loss(loss)
        for _ in range(self.config.redraws):
            self.generator_optimizer.step_on_loss(self.compute_reconstruction_loss(self.codes)[0])
        return loss.detach()

    def compute_reconstruction_loss(self, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss on one batch, G's reconstructions, and their global labels."""
        indices, labels = self.real_data.sample_indices(self.config.batch)
        fake = self.G(codes[indices], torch.searchsorted(self.G.global_labels, labels))
        error = F.mse_loss(fake, self.real_data.get_batch(indices))
        return self.config.reconstruction * error, fake, labels


@dataclass
class PixelStrategy:
    """The parts of a task that depend on what G generates, if that is images."""

    networks: Networks
    config: ResolvedConfig

    def must_hide_real(self) -> bool:
        """If old classes have only generated samples, a real one reveals the label "new class"."""
        return len(self.networks.replay_set.exemplars) < self.networks.generator.class_count

    def prepare_targets(self, real_data: ClassBalancedBuffer) -> Targets:
        config, codes = self.config, None
        if config.reconstruction:  # with more directions, G could reconstruct each image exactly
            direction_count = min(config.latent, len(real_data.samples) // IMAGES_PER_DIRECTION)
            codes = compute_principal_codes(real_data.samples, config.latent, direction_count)
        if codes is None or not config.modes:
            return real_data, codes, StandardNormal(config.latent)
        codes_by_class = list(codes.split(real_data.group_sizes.tolist()))
        prior = fit_mixture(codes_by_class, config.modes, config.shrinkage, config.rarity)
        return real_data, codes, prior

    @torch.no_grad()
    def initialize_generator(self, G: TaskGenerator, data: ClassBalancedBuffer) -> None:
        """Start from the images' median color. From mid-gray, a short task leaves strokes gray."""
        if self.config.reconstruction:
            images, _ = data.sample(256)
            background = images.transpose(0, 1).flatten(1).median(1).values.clamp(-0.95, 0.95)
            G.task_layers.output.bias.copy_(background.atanh().repeat_interleave(4))

    def finalize_generator(self, G: TaskGenerator) -> None:
        """Nothing is left: all of G's layers have been trained."""

    def build_buffer(self, real_groups: list[LabeledSamples]) -> ClassBalancedBuffer:
        """S': samples of every finished task, any exemplars, and `real_groups`."""
        generated = self.generate_groups()
        return ClassBalancedBuffer(generated + self.networks.replay_set.exemplars + real_groups)

    def build_fisher_buffer(self) -> ClassBalancedBuffer:
        return ClassBalancedBuffer(self.generate_groups())

    def refresh_buffer(self, buffer: ClassBalancedBuffer, used_batch_count: int) -> None:
        """Nothing is needed: the buffer has enough images for the whole phase."""

    def generate_groups(self) -> list[LabeledSamples]:
        networks, config = self.networks, self.config
        usable_count = int(config.steps * max(1, config.closing) * config.batch)
        config = replace(config, replay=min(config.replay, usable_count))
        networks.replay_set = networks.replay_set.generate_missing_samples(
            networks.generator, config
        )
        return networks.replay_set.generated


@dataclass
class FeatureStrategy:
    """The same parts, if G generates an encoder's features."""

    networks: Networks
    config: ResolvedConfig
    feature_dim: int

    def must_hide_real(self) -> bool:
        """Surrogates replace the real vectors, and are no better than G's samples."""
        return True

    def prepare_targets(self, real_data: ClassBalancedBuffer) -> Targets:
        self.statistics = fit_feature_statistics(real_data, self.config)
        surrogates, self.codes = self.statistics.sample_surrogates(real_data.group_labels)
        prior = self.statistics.prior if self.config.modes else StandardNormal(self.config.latent)
        return surrogates, self.codes, prior

    def initialize_generator(self, G: TaskGenerator, data: ClassBalancedBuffer) -> None:
        """Nothing is needed: the features are centered."""

    def finalize_generator(self, G: TaskGenerator) -> None:
        solve_output_layer(G, self.statistics, self.codes)

    def build_buffer(self, real_groups: list[LabeledSamples]) -> ClassBalancedBuffer:
        groups = self.networks.replay_set.exemplars + real_groups
        return self.generate_buffer(groups, self.config.residual_noise)

    def build_fisher_buffer(self) -> ClassBalancedBuffer:
        """With no more noise than real features have. More would inflate the Fisher."""
        return self.generate_buffer([], min(1.0, self.config.residual_noise))

    def refresh_buffer(self, buffer: Any, used_batch_count: int) -> None:
        if used_batch_count % max(1, self.config.replay // self.config.batch) == 0:
            with autocast_bf16(self.networks.generator.device, self.config.bf16):
                buffer.regenerate()

    def generate_buffer(self, groups: list[LabeledSamples], noise: float) -> GeneratedFeatureBuffer:
        generator, size = self.networks.generator, self.config.replay
        return GeneratedFeatureBuffer(generator, groups, self.feature_dim, size, noise)


def select_strategy(networks: Networks, config: ResolvedConfig) -> PixelStrategy | FeatureStrategy:
    if config.encoder == "pixels":
        return PixelStrategy(networks, config)
    return FeatureStrategy(networks, config, networks.discriminator.backbone.hidden.in_features)
