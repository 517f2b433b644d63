"""Remove and rename the classes of a trained model. Each function returns a new model.

Removal needs no image. The class leaves G, and G then replays the others to new classifiers.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import nn

from .data.inputs import Label, validate_label_types
from .encoders import FeatureEncoder
from .method import task as paper
from .method.generator import FinishedTask, GrowingGenerator
from .method.replay import ClassBalancedBuffer, ReplaySet, generate_images
from .method.task import Networks
from .model import Model, validate_losses
from .runtime import Losses, isolate_torch_state
from .tuned import task as tuned
from .tuned.prior import MIN_SAMPLES_FOR_MIXTURE, GaussianMixture


def rename_class(model: Model, old_label: Label, new_label: Label) -> Model:
    model.get_class_index(old_label)
    if new_label != old_label and new_label in model.classes:
        raise ValueError(f"cannot rename {old_label!r}: the model already has {new_label!r}")
    validate_label_types([*model.classes, new_label])
    model = copy.copy(model)
    model.tasks = [[new_label if x == old_label else x for x in task] for task in model.tasks]
    return model


def remove_classes(source: Model, labels: Collection[Label]) -> Model:
    config, removed = source.config, {source.get_class_index(label) for label in labels}
    kept = [index for index in range(len(source.classes)) if index not in removed]
    if not config.has_generator:
        raise ValueError(f"method={config.method!r} has no generator to replay the other classes")
    if not kept:
        raise ValueError(f"a model must keep a class, but labels has all of them: {list(labels)}")
    if not removed:
        return source
    model, new_indices = copy.copy(source), {old: new for new, old in enumerate(kept)}
    tasks = ([label for label in task if label not in labels] for task in source.tasks)
    model.tasks = [task for task in tasks if task]

    with isolate_torch_state(model.device, config.seed):
        generator = copy.deepcopy(source.networks.generator)
        old_tasks = [task for task in generator.tasks if task.sample_counts.keys() - removed]
        generator.tasks = [select_classes(task, new_indices) for task in old_tasks]
        groups = source.networks.replay_set.exemplars
        exemplars = [(new_indices[label], x) for label, x in groups if label in new_indices]
        if isinstance(model.encoder, FeatureEncoder):
            model.encoder, shift = recenter_features(model.encoder, generator)
            exemplars = [(label, (vectors - shift).half()) for label, vectors in exemplars]
        else:  # a pixel task's weights can generate all its classes, whatever the label
            indices = [i for i, task in enumerate(old_tasks) if task.sample_counts.keys() & removed]
            distill_tasks(model, generator, indices)
        for weight, is_frozen in zip(generator.weights, generator.get_frozen_masks(), strict=True):
            weight.masked_fill_(~is_frozen, 0)  # a product with 0 would keep the sign
        model.networks = create_classifiers(model, generator, ReplaySet(exemplars=exemplars))
        train_classifiers(model)
    return model


def select_classes(task: FinishedTask, new_indices: dict[int, int]) -> FinishedTask:
    """The task without the parameters of other classes. `new_indices` maps global labels."""
    rows = [row for row, label in enumerate(task.sample_counts) if label in new_indices]
    layers, prior = task.task_layers, task.prior
    weight = layers.label_embedding.weight[rows].detach()
    layers.label_embedding = nn.Embedding.from_pretrained(weight, freeze=False)
    if hasattr(layers, "class_means"):
        layers.class_means = nn.Parameter(layers.class_means[rows].detach())
    if isinstance(prior, GaussianMixture):
        is_used = prior.weights[rows].any(0)
        weights = prior.weights[rows][:, is_used]
        prior = GaussianMixture(weights, prior.means[is_used], prior.scale_tril[is_used])
    counts = {new_indices[k]: count for k, count in task.sample_counts.items() if k in new_indices}
    return replace(task, prior=prior, sample_counts=counts)


@torch.no_grad()
def recenter_features(
    encoder: FeatureEncoder, generator: GrowingGenerator
) -> tuple[FeatureEncoder, torch.Tensor]:
    """Center on the first remaining task. Returns a new encoder, and the shift of its features.

    The old center is a mean over the first task, from which a removed class's could be solved.
    """
    G = generator.build_replay_generator(generator.tasks[0])
    local_labels = torch.arange(len(G.global_labels), device=generator.device)
    shift = G(G.prior.compute_means(local_labels), local_labels).mean(0)
    for task in generator.tasks:
        task.task_layers.class_means -= shift
    encoder = copy.deepcopy(encoder, {id(encoder.network): encoder.network})
    encoder.center += shift * encoder.scale
    return encoder, shift


def distill_tasks(model: Model, generator: GrowingGenerator, indices: list[int]) -> None:
    """Replace these tasks of G by new ones, which train on the samples of their classes."""
    if not indices:
        return
    config = replace(model.config, consolidation="none", rarity=0.0)  # the samples have `rarity`
    counts = tuned.StepCounts(tuned.compute_step_counts(config, 1, 0).adversarial, classifier=0)
    replay_set, teacher = (
        ReplaySet().generate_missing_samples(generator, config),
        copy.copy(generator),
    )
    buffers = {}
    for index in indices:
        teacher.tasks = [task := generator.tasks[index]]
        groups = [
            (label, generate_images(teacher, label, max(count, MIN_SAMPLES_FOR_MIXTURE - 1), label))
            for label, count in task.sample_counts.items()
        ]
        buffers[index] = ClassBalancedBuffer(groups)
        # All masks are cleared before any training, so that no new task can use the old weights.
        empty_masks = list(map(torch.zeros_like, task.packed_masks))
        generator.tasks[index] = replace(task, packed_masks=empty_masks)
    for index, data in buffers.items():
        networks = create_classifiers(model, generator, replay_set)
        if config.has_additions:
            exhaust_steps(tuned.learn_task(networks, data, counts, config))
        else:
            exhaust_steps(paper.learn_task(networks, data, config))
        sample_counts = generator.tasks[index].sample_counts
        generator.tasks[index] = replace(generator.tasks.pop(), sample_counts=sample_counts)


def create_classifiers(
    model: Model, generator: GrowingGenerator, replay_set: ReplaySet
) -> Networks:
    networks = replace(model.build_networks(), generator=generator, replay_set=replay_set)
    networks.add_classes(generator.class_count)
    return networks


def train_classifiers(model: Model) -> None:
    """Train D' and C on G's samples, for as many steps as the longer phase of a task."""
    config, networks, tasks = model.config, model.networks, model.networks.generator.tasks
    if config.method != "tmn":
        config = replace(config, consolidation="none")
    image_count = networks.generator.real_sample_count
    counts = tuned.compute_step_counts(config, len(model.classes), image_count)
    counts = tuned.StepCounts(0, max(counts.classifier, config.steps) * (len(model.classes) > 1))
    exhaust_steps(tuned.learn_task(networks, None, counts, config))
    for network in networks.classifiers.values():  # its one estimate stands for all tasks
        network.importance = {name: len(tasks) * x for name, x in network.importance.items()}


def exhaust_steps(steps: Iterable[Losses]) -> None:
    for losses in steps:
        validate_losses(losses)
