"""Weight consolidation for D' and C: the penalty λ·Σ F·(θ − θ*)² of eq. 1 and 4.

θ* is a weight's value after the previous task, and F is its importance. Elastic weight
consolidation (EWC) takes F from the Fisher information. Synaptic intelligence (SI), the paper's
comparison, takes it from the weight's contribution to the decrease of the loss.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ResolvedConfig
from .classifier import Classifier, compute_fisher_targets
from .replay import ClassBalancedBuffer
lazy from ..fisher import fisher_diagonal
lazy from ..kernels.backend import Backend
lazy from ..optim import ConsolidatedAdam, Schedule

MAX_FISHER_SAMPLES_TO_STEPS_RATIO = 3  # so that a short task stays fast
FISHER_CLIP_TOP_K = 16
SI_DAMPING = 0.1  # ξ of Zenke et al.: it bounds the importance of a weight with a tiny displacement

Importance = dict[str, Tensor]  # F, by parameter name
OptimizerState = Mapping[Tensor, dict[str, Tensor]]
# From a network in eval mode, samples, their cross-entropy targets (N, classes), and the state of
# the network's optimizer.
ImportanceFn = Callable[[Classifier, Tensor, Tensor, OptimizerState], Importance]


def build_classifier_optimizers(
    classifiers: dict[str, Classifier], schedule: Schedule, config: ResolvedConfig
) -> dict[str, ConsolidatedAdam]:
    """An Adam for D' and one for C. Each step adds the penalty's gradient, 2λ·F·(θ − θ*)."""
    optimizers = {}
    for name, network in classifiers.items():
        if not is_consolidated(name, config):
            network.importance = {}
        optimizers[name] = ConsolidatedAdam(
            network.named_parameters(),
            lr=schedule[name],
            betas=(config.momentum if name == "aux" else 0.9, 0.99),
            strength=config.aux_strength if name == "aux" else config.classifier_strength,  # λ
            track_path=is_consolidated(name, config) and config.consolidation == "si",
            backend=config.backend,
        )
        optimizers[name].consolidate(network.importance)  # θ* is the current weights
    return optimizers


def is_consolidated(network_name: str, config: ResolvedConfig) -> bool:
    return config.consolidation != "none" and config.consolidate in ("both", network_name)


def compute_ewc_importance(
    network: Classifier,
    samples: Tensor,
    targets: Tensor,
    optimizer_state: OptimizerState,
    backend: Backend = "auto",
) -> Importance:
    """EWC: the mean over samples of the squared gradient of the cross-entropy."""
    loss = partial(F.cross_entropy, reduction="none")
    return fisher_diagonal(network, samples, targets, loss, backend=backend)


def compute_si_importance(
    network: Classifier, samples: Tensor, targets: Tensor, optimizer_state: OptimizerState
) -> Importance:
    """SI: each weight's path integral, over its squared displacement. It needs no samples.

    The optimizer sums the path integral, the weight's contribution to the decrease of its own loss.
    For C that is eq. 4's distillation loss, where the paper uses eq. 5. For D' the displacement
    also includes the critic's steps.
    """
    importance = {}
    for name, weight in network.backbone.named_parameters(prefix="backbone"):
        state = optimizer_state[weight]
        displacement = weight.detach() - state["anchor"]  # θ − θ*
        importance[name] = state["path"].clamp(min=0) / (displacement.square() + SI_DAMPING)
    return importance


def update_importance(
    classifiers: dict[str, Classifier],
    optimizers: dict[str, ConsolidatedAdam],
    data: ClassBalancedBuffer,
    task_count: int,
    config: ResolvedConfig,
    importance_fn: ImportanceFn | None = None,
) -> None:
    """Estimate the importance of the backbones' weights, and average it into F.

    The paper does not say how tasks are combined. A running mean stops F from growing with their
    number. The heads grow, and are not consolidated. `importance_fn` replaces EWC or SI.
    """
    names = [name for name in classifiers if is_consolidated(name, config)]
    class_count = classifiers["aux"].class_count
    if not names or class_count == 1:  # with one class the cross-entropy is always zero
        return
    if importance_fn is None and config.consolidation == "si":
        importance_fn = compute_si_importance
    importance_fn = importance_fn or partial(compute_ewc_importance, backend=config.backend)

    max_count = min(MAX_FISHER_SAMPLES_TO_STEPS_RATIO * config.steps, len(data.samples))
    indices, labels = data.sample_indices(min(config.fisher_samples, max_count))
    samples = data.get_batch(indices)
    with torch.no_grad():
        logits = {
            name: torch.cat([network.eval()(batch) for batch in samples.split(256)])
            for name, network in classifiers.items()
        }
    for name in names:
        if name == "aux":  # eq. 2
            targets = F.one_hot(labels, class_count).float()
        else:  # eq. 5
            targets = compute_fisher_targets(labels, logits["aux"])
        # Cross-entropy is linear in its targets, so this weighs each sample's loss.
        targets = targets * compute_clipping_weights(logits[name], targets, indices)[:, None]
        network, state = classifiers[name], optimizers[name].state if optimizers else {}
        network.importance = {
            key: (network.importance.get(key, 0) * (task_count - 1) + value) / task_count
            for key, value in importance_fn(network, samples, targets, state).items()
            if key.startswith("backbone.")
        }
    for network in classifiers.values():
        network.train()


def compute_clipping_weights(logits: Tensor, targets: Tensor, indices: Tensor) -> Tensor:
    """A weight for each sample's loss, so that no image dominates the Fisher. Not in the paper.

    This is for privacy: one misclassified image can otherwise supply most of the Fisher, and be
    reconstructed from a saved model. The `FISHER_CLIP_TOP_K` largest values of ‖∂L/∂logits‖² are
    made equal, and all are rescaled to the original sum. Equal `indices` mean the same image.
    """
    gradients = targets.sum(1, keepdim=True) * logits.softmax(1) - targets
    _, inverse, repeat_counts = indices.unique(return_inverse=True, return_counts=True)
    squared_norms = gradients.double().square().sum(1).clamp(min=1e-100)  # avoids 0 / 0
    image_totals = squared_norms.new_zeros(len(repeat_counts)).index_add_(0, inverse, squared_norms)
    limit = image_totals.topk(min(FISHER_CLIP_TOP_K, len(image_totals))).values[-1]
    clipped = image_totals.clamp(max=limit)
    scale = (image_totals.sum() / clipped.sum()).clamp(max=1e12)  # avoids overflow in float32
    return (scale * clipped / image_totals).sqrt()[inverse].float()
