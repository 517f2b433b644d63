"""`fisher_diagonal`: the fused path for each parameter that passes a check, else the general one.

One forward and one backward pass give each operation's input and its output's gradient, and skip
the weights' gradients. From those the kernels form Σₙ gₙ² (`rules.py`). Two samples also go
through plain autograd (`SelfCheck`), and a parameter that disagrees takes `general.py`'s path.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..kernels.backend import Backend, resolve_backend
from .batches import Batch, Kind, LabelAligner, Loss, assign_labels, iterate_batches
from .general import (
    CHECKED_SAMPLE_COUNT,
    HALF_TOLERANCE,
    NOISE_FRACTION,
    Forward,
    SelfCheck,
    Tensors,
    allocate_fisher,
    compute_fisher_loop,
    compute_fisher_vmap,
    get_tolerance,
    sum_per_parameter,
)
from .rules import (
    Graph,
    Layout,
    Node,
    Rule,
    Samples,
    UnsupportedLayoutError,
    find_rule,
    get_output_shape,
)
from .scope import localize_module, preserve_module_state, sum_over_ranks

MIN_BATCH_SIZE = CHECKED_SAMPLE_COUNT + 1
MAX_CPU_BATCH_SIZE, MAX_GPU_BATCH_SIZE = 256, 4096
MAX_CPU_ACTIVATIONS = 2**25  # values in a batch. Larger tensors would cause page faults.
GPU_BYTES_PER_ACTIVATION = 32  # so a batch takes about a quarter of the free memory


class FisherDiagonal(dict[str, Tensor]):
    """A tensor for each parameter's name. A copy, or a saved one, is an ordinary dictionary.

    Attributes:
        general_path_names: The parameters that took the slow, general path in some batch.
        parameters: The parameter of each name, for an optimizer that was given no names.
    """

    general_path_names: list[str]
    parameters: Tensors

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


def fisher_diagonal(
    module: nn.Module,
    inputs: Any,
    targets: Any = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    backend: Backend = "auto",
    *,
    kind: Kind = "empirical",
    autocast_dtype: torch.dtype | None = None,
    progress: bool = False,
) -> FisherDiagonal:
    """Compute the mean over samples of each trainable parameter's squared gradient.

    Args:
        module: It runs in eval mode, and is left as it was. Under DistributedDataParallel or
            FSDP2, each rank passes its shard of the data, and gets the Fisher of all shards.
        inputs: A tensor, a tuple of arguments or a dict of keywords, each (samples, …). Without
            `targets`, also an iterable of (inputs, targets), or of dicts with "labels".
        targets: (samples, …), for `loss`.
        loss: From outputs and targets to (samples, …), which is summed over each sample. The
            default is cross-entropy.
        batch_size: The most samples in one pass. The default depends on their activations.
        backend: "auto", "triton", "numba" or "torch".
        kind: The labels are the targets if it is "empirical", samples from the model's
            probabilities if "sampled", and all classes, weighted by those, if "exact".
        autocast_dtype: Run the model under autocast to this dtype. By default it runs in its own,
            without TF32.
        progress: Show a progress bar.

    Returns:
        For each parameter's name, a tensor of its shape, in float32 or, if it has that, float64.
    """
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be empirical, sampled or exact, got {kind!r}")
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be positive, got {batch_size}")
    if autocast_dtype not in (None, torch.bfloat16):  # float16 gradients would underflow
        raise ValueError(f"autocast_dtype must be None or torch.bfloat16, got {autocast_dtype}")
    fisher = FisherDiagonal()
    fisher.parameters, fisher.general_path_names = get_trainable_parameters(module), []
    if not fisher.parameters:
        return fisher
    for name, parameter in fisher.parameters.items():
        if parameter.is_complex():
            raise ValueError(f"{name} is complex: freeze it, or make it a real parameter")
    resolve_backend(backend, next(iter(fisher.parameters.values())).device)
    raise_mmap_threshold()

    with localize_module(module) as process_groups, preserve_module_state(module):
        accumulator = FisherAccumulator(module, kind, backend, autocast_dtype)
        with sum_over_ranks(process_groups, accumulator.get_totals, accumulator.sample_count):
            accumulator.add_batches(
                iterate_batches(inputs, targets, kind, loss), batch_size, progress
            )
        if not (sample_count := int(accumulator.sample_count)):
            raise ValueError("inputs must have at least one sample")
        for name, total in accumulator.get_totals().items():
            fisher[name] = total.div_(sample_count).clamp_(min=0)  # a cross term can round below 0
    fisher.general_path_names = [name for name in fisher if name in accumulator.general_path_names]
    return fisher


def get_trainable_parameters(module: nn.Module) -> dict[str, Any]:
    return {
        name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad
    }


def raise_mmap_threshold() -> None:
    """glibc raises its mmap and trim thresholds when a block of just under 32 MB is freed.

    Otherwise each batch in a new process causes page faults, which cost about a fifth more time.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def get_free_gpu_bytes(device: torch.device) -> int:
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@dataclass
class CheckResult:
    """What the self-check found for the graphs of one signature."""

    layouts: dict[str, Layout] = field(default_factory=dict)
    unverified: set[str] = field(default_factory=set)  # the checked samples gave them no gradient
    noise_level: float = 0.0  # of one sample's Fisher


class FisherAccumulator:
    """Σ gₙ² over the batches so far."""

    def __init__(
        self, model: nn.Module, kind: Kind, backend: Backend, autocast_dtype: torch.dtype | None
    ) -> None:
        self.model, self.kind, self.backend, self.autocast_dtype = (
            model,
            kind,
            backend,
            autocast_dtype,
        )
        self.parameters = get_trainable_parameters(model)
        self.device = next(iter(self.parameters.values())).device
        self.weight_count = sum(p.numel() for p in model.parameters())
        self.totals: Tensors = {}  # allocated at first use, after the self-check's peak
        self.sample_count = torch.zeros((), dtype=torch.long, device=self.device)
        self.activations_per_input = 0.0
        self.class_axis: int | None = None
        self.check_results: dict[Hashable, CheckResult] = {}
        self.is_vmap_correct: dict[tuple[str, ...], bool] = {}
        self.general_path_names: set[str] = set()

    def get_total(self, name: str) -> Tensor:
        if name not in self.totals:
            self.totals[name] = allocate_fisher(self.parameters[name])
        return self.totals[name]

    def get_totals(self) -> Tensors:
        return {name: self.get_total(name) for name in self.parameters}

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, self.autocast_dtype, self.autocast_dtype is not None
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return self.model(*args, **kwargs)

    def select_batch_size(self, data: Batch) -> int:
        """Until a batch has been measured, its activations are estimated from its input."""
        first = data.tensors[0]
        estimate = 128 if first.is_floating_point() else max(1024, self.weight_count // 500)
        activations = (self.activations_per_input or estimate) * first[0].numel()
        is_measured_on_gpu = self.device.type != "cpu" and self.activations_per_input
        limit = MAX_GPU_BATCH_SIZE if is_measured_on_gpu else MAX_CPU_BATCH_SIZE
        budget = max(MAX_CPU_ACTIVATIONS, self.weight_count)
        if self.device.type == "cuda" and activations * min(limit, len(data)) > budget:
            budget = get_free_gpu_bytes(self.device) // GPU_BYTES_PER_ACTIVATION
        return max(MIN_BATCH_SIZE, min(limit, int(budget / max(1, activations))))

    def add_batches(self, batches: Iterable[Batch], batch_size: int | None, progress: bool) -> None:
        aligner = LabelAligner(self.model, self.forward, self.kind)
        with tqdm(unit=" samples", disable=not progress) as bar:
            for data in batches:
                start = 0
                while start < len(data):
                    size = batch_size or self.select_batch_size(data)
                    if not batch_size and len(data) - start == size + 1:
                        size += 1  # one sample alone has another graph, and so another self-check
                    batch = aligner.align_labels(data[start : start + size].copy_to(self.device))
                    self.add_batch(batch)
                    start += len(batch)
                    bar.update(len(batch))
                self.sample_count += len(data)

    def add_batch(self, batch: Batch) -> None:
        outputs = batch.compute_outputs(self.forward)
        for labeled in assign_labels(batch, outputs, self.kind, self.class_axis):
            self.class_axis = labeled.class_axis
            if names := self.add_fused(labeled, outputs):
                self.general_path_names.update(names)
                for name, total in self.compute_general(names, labeled).items():
                    self.get_total(name).add_(total)

    def add_fused(self, batch: Batch, outputs: Any) -> tuple[str, ...]:
        """Add what the rules can. Returns the parameters that are left for the general path."""
        graph, count = Graph(batch.compute_losses(outputs)), len(batch)
        used_names, rules = self.find_rules(graph)
        shapes = {node: get_output_shape(node) for rule in rules.values() for node in rule.nodes}
        self.activations_per_input = sum(map(math.prod, shapes.values())) / max(
            1, batch.tensors[0].numel()
        )
        # With one sample, or one row for each, all layouts are the same.
        signature = (
            count == 1,
            *(
                (name, node.name(), len(shapes[node]), shapes[node][:1] == [count])
                for name, rule in rules.items()
                for node in rule.nodes
            ),
        )
        verify = None
        if signature not in self.check_results:
            self.check_results[signature] = CheckResult()
            # Autocast's rounding could hide a wrong rule, or fail a correct one.
            if not (
                self.autocast_dtype
                and self.verify_without_autocast(batch, graph.losses, self.check_results[signature])
            ):
                verify = self.build_verifier(
                    graph, rules, batch, outputs, self.check_results[signature], self.forward
                )
        result, pending_names, unverified_totals = self.check_results[signature], set(), {}

        def accumulate(name: str, grad_outputs: list[Tensor]) -> None:
            if verify:
                verify(name, grad_outputs)
            if name in result.unverified:
                unverified_totals[name] = allocate_fisher(self.parameters[name])
            elif name not in result.layouts:
                pending_names.add(name)
                return
            samples = Samples(count, result.layouts.get(name, Layout.BATCH_FIRST), self.backend)
            try:
                rules[name].accumulate(
                    unverified_totals.get(name, self.get_total(name)), samples, *grad_outputs
                )
            except UnsupportedLayoutError:
                pending_names.add(name)

        run_rules(graph, rules, accumulate)
        for name, total in sum_per_parameter(unverified_totals).items():
            if total > count * result.noise_level:
                pending_names.add(name)
                if not result.noise_level:  # no checked sample had a gradient, so check again
                    self.check_results.pop(signature, None)
            elif name not in pending_names:
                self.get_total(name).add_(unverified_totals[name])
        return tuple(name for name in used_names if name in pending_names or name not in rules)

    def find_rules(self, graph: Graph) -> tuple[list[str], dict[str, Rule]]:
        """The parameters that the graph uses, and the rule of each that has one."""
        paths = graph.find_paths(self.parameters)
        rules = {name: find_rule(self.parameters[name], uses) for name, uses in paths.items()}
        return list(paths), {
            name: rule
            for name, rule in rules.items()
            if rule and graph.dynamic_nodes.isdisjoint(rule.nodes)
        }

    def build_verifier(
        self,
        graph: Graph,
        rules: dict[str, Rule],
        batch: Batch,
        outputs: Any,
        result: CheckResult,
        forward: Forward,
    ) -> Callable[[str, list[Tensor]], None]:
        """A function that records in `result` whether one parameter's rule is correct."""
        parameters = {name: self.parameters[name] for name in rules} or self.parameters
        is_autocast = self.autocast_dtype and forward is not self.model
        tolerance = HALF_TOLERANCE if is_autocast else get_tolerance(parameters)
        # For a check in another precision, Triton would compile more kernels.
        backend: Backend = (
            "torch" if forward is self.model and self.device.type == "cuda" else self.backend
        )
        check = SelfCheck(forward, parameters, batch, outputs, graph.losses, tolerance)
        result.noise_level = check.noise_level

        def verify(name: str, grad_outputs: list[Tensor]) -> None:
            if layout := check.find_layout(name, rules[name], grad_outputs, backend):
                result.layouts[name] = layout
            elif check.sums[name] <= check.noise_level:
                result.unverified.add(name)

        return verify

    def verify_without_autocast(self, batch: Batch, losses: Tensor, result: CheckResult) -> bool:
        """Check on the few samples with the largest loss. False if the model needs autocast."""
        indices = losses.detach().abs().topk(min(len(batch), MIN_BATCH_SIZE)).indices
        batch = batch.map_tensors(lambda tensor: tensor[indices.to(tensor.device)])
        try:
            outputs = batch.compute_outputs(self.model)
        except RuntimeError:  # its layers or inputs differ in dtype
            return False
        graph = Graph(batch.compute_losses(outputs))
        _, rules = self.find_rules(graph)
        run_rules(
            graph, rules, self.build_verifier(graph, rules, batch, outputs, result, self.model)
        )
        result.noise_level *= 1e4  # bfloat16 leaves more of a gradient that is zero
        return True

    def compute_general(self, names: tuple[str, ...], batch: Batch) -> Tensors:
        parameters = {name: self.parameters[name] for name in names}
        if names not in self.is_vmap_correct and len(batch) > 4 * CHECKED_SAMPLE_COUNT:
            self.is_vmap_correct[names] = False
            with suppress(Exception):  # vmap rejects control flow, hooks and more, in many ways
                self.is_vmap_correct[names] = self.check_vmap(
                    parameters, batch[:CHECKED_SAMPLE_COUNT]
                )
        if self.is_vmap_correct.get(names):
            with self.autocast():
                return compute_fisher_vmap(self.model, parameters, batch)
        return compute_fisher_loop(self.forward, parameters, batch)

    def check_vmap(self, parameters: dict[str, nn.Parameter], batch: Batch) -> bool:
        expected = compute_fisher_loop(self.model, parameters, batch)
        actual = compute_fisher_vmap(self.model, parameters, batch)
        sums, tolerance = sum_per_parameter(expected), get_tolerance(parameters)
        errors = sum_per_parameter({name: (actual[name] - expected[name]).abs_() for name in sums})
        noise_level = NOISE_FRACTION * max(sums.values())
        return noise_level > 0 and all(errors[k] <= tolerance * sums[k] + noise_level for k in sums)


def run_rules(
    graph: Graph, rules: dict[str, Rule], on_ready: Callable[[str, list[Tensor]], None]
) -> None:
    """Run the backward pass, and call `on_ready` as soon as a rule has all its gradients."""
    names_by_node, arrived = defaultdict(list), defaultdict[str, dict[Node, Any]](dict)
    for name, rule in rules.items():
        for node in rule.nodes:
            names_by_node[node].append(name)

    def on_gradient(node: Node, grad_output: Tensor | None) -> None:
        for name in names_by_node[node]:
            arrived[name][node], nodes = grad_output, rules[name].nodes
            if len(arrived[name]) < len(nodes):
                continue
            grads = arrived.pop(name)
            if present := [grad for grad in grads.values() if grad is not None]:
                with torch.no_grad():
                    on_ready(
                        name,
                        [
                            present[0].new_zeros(get_output_shape(n))
                            if grads[n] is None
                            else grads[n]
                            for n in nodes
                        ],
                    )

    if rules:
        graph.stream_gradients(names_by_node, on_gradient)
