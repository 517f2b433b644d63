"""The fused path: read a batch's autograd graph, and find a rule for each parameter.

A rule forms Σ gₙ² from an operation's saved input and the gradient of its output. It assumes how
the parameter acts, and where the samples are; `general.SelfCheck` verifies that. All access to
autograd's private attributes is in this file.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ..kernels.backend import Backend
from ..kernels.fisher import ConvParams, channel_fisher, conv_fisher

Node = Any  # torch.autograd.graph.Node
MAX_PATH_LENGTH = 8
MAX_GRADIENT_NUMEL = 2**24  # of the per-sample gradients that are in memory at once
# These keep every element, at an index that depends on shapes alone.
TRANSPOSING_OPERATIONS = {"T", "Transpose", "Permute"}
RESHAPING_OPERATIONS = TRANSPOSING_OPERATIONS | {
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze"),
    *("Unbind", "Select", "Stack"),
}
SCATTERING_PREFIXES = (
    "IndexPut",
    "IndexAdd",
    "IndexCopy",
    "IndexReduce",
    "Scatter",
    "Segment",
    "Put",
)
GATHERING_PREFIXES = ("Index", "Gather", "MaskedSelect", "MaskedScatter", "Take", "Sort")
BROADCASTING_OPERATIONS = ("Add", "Sub", "Mul", "Expand")


@dataclass(frozen=True)
class Edge:
    """An operation, and the index of one of its operands."""

    node: Node
    operand: int

    @property
    def operation(self) -> str:
        return get_operation(self.node)


def get_operation(node: Node) -> str:
    return parse_operation(node.name())


@cache
def parse_operation(node_name: str) -> str:
    return node_name.partition("Backward")[0]


def get_output_shape(node: Node, output_index: int = 0) -> list[int]:
    return list(node._input_metadata[output_index].shape)


class Graph:
    """The operations that lead to `losses`, (samples,)."""

    def __init__(self, losses: Tensor) -> None:
        self.losses = losses
        self.consumers: dict[Node, list[Edge]] = defaultdict(list)
        self.sources: dict[Node, list[Node]] = {}
        moved = []
        stack = [losses.grad_fn] if losses.grad_fn else []
        while stack:
            node = stack.pop()
            self.sources[node] = []
            for operand, (source, output_index) in enumerate(node.next_functions):
                if source is None:
                    continue
                if source not in self.consumers:
                    stack.append(source)
                self.consumers[source].append(Edge(node, operand))
                self.sources[node].append(source)
                if self.moves_rows(node, operand, source, output_index):
                    moved.append(source)
        # Which sample a row of these belongs to can depend on the data, as with packed tokens or a
        # mixture of experts. So a check of some samples says nothing about the others.
        self.dynamic_nodes = self.collect_reachable(moved, self.sources.__getitem__)

    def moves_rows(self, node: Node, operand: int, source: Node, output_index: int) -> bool:
        """Whether `node` selects, merges or reorders its operand's rows other than by reshaping."""
        operation, count = get_operation(node), len(self.losses)
        if operation in RESHAPING_OPERATIONS or hasattr(source, "variable"):
            return False
        try:
            shape, result_shape = get_output_shape(source, output_index), get_output_shape(node)
        except RuntimeError:  # a nested tensor has no shape
            return True
        if operation.startswith(SCATTERING_PREFIXES):
            return True
        if operation.startswith(GATHERING_PREFIXES):
            return not shape[:1] == result_shape[:1] == [count]
        if operation in ("Mm", "Addmm", "Bmm") and operand == 1 + (operation == "Addmm"):
            # The right operand's rows are contracted, unless it is a batch of several matrices.
            return operation != "Bmm" or shape[0] % count != 0
        if operation in ("Mm", "Bmm") and get_operation(source) in TRANSPOSING_OPERATIONS:
            return shape[0] % count != 0 or operation == "Mm"
        is_sequence_first = len(shape) > 2 and shape[1] == count
        if is_sequence_first and not (
            operation.startswith("Split") and len(node._input_metadata) == count
        ):
            return False
        return shape[:1] != result_shape[:1]

    @staticmethod
    def collect_reachable(
        starts: list[Node], get_neighbors: Callable[[Node], list[Node]]
    ) -> set[Node]:
        reached, stack = set(starts), list(starts)
        while stack:
            new = set(get_neighbors(stack.pop())) - reached
            reached |= new
            stack += new
        return reached

    def find_paths(self, parameters: dict[str, nn.Parameter]) -> dict[str, list[list[Edge]]]:
        """For each parameter that affects the losses: the first few edges of each of its uses."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        leaves = {names.get(id(getattr(node, "variable", None))): node for node in self.consumers}
        return {name: self.follow_uses(leaves[name]) for name in parameters if name in leaves}

    def follow_uses(self, node: Node) -> list[list[Edge]]:
        paths = []
        for edge in self.consumers[node]:
            if edge.operation == "ToCopy":  # autocast shares one cast among all uses
                paths += [[edge, *path] for path in self.follow_uses(edge.node)]
                continue
            paths.append(path := [edge])
            while len(path) < MAX_PATH_LENGTH and len(self.consumers.get(path[-1].node, ())) == 1:
                path += self.consumers[path[-1].node]
        return paths

    def stream_gradients(
        self, nodes: Collection[Node], on_gradient: Callable[[Node, Tensor | None], None]
    ) -> None:
        """Call `on_gradient` with each node's `grad_output` as it is computed, and keep none."""

        def get_consumers(node: Node) -> list[Node]:
            return [edge.node for edge in self.consumers.get(node, ())]

        def run_hook(node: Node, grad_outputs: tuple[Tensor | None, ...]) -> None:
            on_gradient(node, grad_outputs[0])

        # Autograd runs only the nodes downstream of the gradients that are requested.
        executed = self.collect_reachable(
            [c for n in nodes for c in get_consumers(n)], get_consumers
        )
        requested = [node for node in nodes if node not in executed]
        handles = [n.register_prehook(partial(run_hook, n)) for n in nodes if n in executed]
        try:
            edges = [GradientEdge(node, 0) for node in requested]
            grads = torch.autograd.grad(
                self.losses.sum(), edges, retain_graph=True, allow_unused=True
            )
        finally:
            for handle in handles:
                handle.remove()
        for node, grad in zip(requested, grads, strict=True):
            on_gradient(node, grad)


class UnsupportedLayoutError(Exception):
    """A tensor does not have the samples where the layout puts them."""


class Layout(Enum):
    BATCH_FIRST = "(N·k, …)"
    FOLDED_SEQUENCE_FIRST = "(k·N, …)"
    SEQUENCE_FIRST = "(k, N, …)"


@dataclass(frozen=True)
class Samples:
    """Where a batch's samples are in a tensor, and which of them to take."""

    count: int
    layout: Layout
    backend: Backend
    selection: slice = slice(None)

    def split(self, tensor: Tensor) -> Tensor:
        """(samples, rows of each, …)"""
        if self.layout is Layout.SEQUENCE_FIRST:
            if tensor.dim() < 3 or tensor.shape[1] != self.count:
                raise UnsupportedLayoutError
            return tensor.transpose(0, 1)[self.selection]
        if not tensor.dim() or len(tensor) % self.count:
            raise UnsupportedLayoutError
        if self.layout is Layout.BATCH_FIRST:
            return tensor.unflatten(0, (self.count, -1))[self.selection]
        return tensor.unflatten(0, (-1, self.count)).transpose(0, 1)[self.selection]

    def select(self, tensor: Tensor) -> Tensor:
        """From a tensor with one row for each sample."""
        if len(tensor) != self.count:
            raise UnsupportedLayoutError
        return tensor[self.selection]

    def split_by_last_axis(self, tensor: Tensor, channel_count: int) -> Tensor:
        """(samples, channels, positions)"""
        tensor = self.split(tensor)
        if tensor[0].numel() % channel_count:
            raise UnsupportedLayoutError
        return tensor.reshape(len(tensor), -1, channel_count).mT


@dataclass(frozen=True)
class Rule:
    """`accumulate(fisher, samples, *grad_outputs)` takes the output gradient of each of `nodes`."""

    name: str
    nodes: tuple[Node, ...]
    accumulate: Callable[..., None]


@dataclass(frozen=True)
class Use:
    """The operation through which a parameter acts."""

    node: Node
    is_bias: bool
    prefix: str  # what is applied to the parameter first: "T", "Repeat" or ""


def accumulate_linear(use: Use, fisher: Tensor, samples: Samples, grad_output: Tensor) -> None:
    """A 1×1 convolution over the sequence."""
    x, grads = (t[..., None] for t in split_linear_operands(use, samples, grad_output))
    if use.prefix == "T":
        conv_fisher(fisher[..., None, None], x, grads, ConvParams(), samples.backend)
    else:  # the weight is (in, out), so the operands exchange roles
        conv_fisher(fisher[..., None, None], grads, x, ConvParams(), samples.backend)


def split_linear_operands(use: Use, samples: Samples, grad_output: Tensor) -> list[Tensor]:
    x = use.node._saved_mat1 if hasattr(use.node, "_saved_mat1") else use.node._saved_self
    return [samples.split_by_last_axis(tensor, tensor.shape[1]) for tensor in (x, grad_output)]


def accumulate_linear_bias(use: Use, fisher: Tensor, samples: Samples, grad_output: Tensor) -> None:
    if grad_output.shape[1:] != fisher.shape:
        raise UnsupportedLayoutError
    channel_fisher(
        fisher, None, samples.split_by_last_axis(grad_output, len(fisher)), samples.backend
    )


def accumulate_convolution(use: Use, fisher: Tensor, samples: Samples, grad_output: Tensor) -> None:
    node, grads = use.node, samples.select(grad_output)
    if grads.dim() > 4:
        raise UnsupportedLayoutError
    if use.is_bias:
        channel_fisher(fisher, None, grads.flatten(2), samples.backend)
        return
    x, is_1d = samples.select(node._saved_input), fisher.dim() == 3
    if node._saved_transposed:  # it is a convolution from its output to its input
        x, grads = grads, x
    if is_1d:  # of height 1
        fisher, x, grads = fisher[:, :, None], x[:, :, None], grads[:, :, None]

    def to_pair(values: tuple[int, ...], neutral: int) -> tuple[int, int]:
        return (neutral if is_1d else values[0]), values[-1]

    conv = ConvParams(
        stride=to_pair(node._saved_stride, 1),
        padding=to_pair(node._saved_padding, 0),
        dilation=to_pair(node._saved_dilation, 1),
        groups=node._saved_groups,
    )
    conv_fisher(fisher, x, grads, conv, samples.backend)


def accumulate_batch_norm(use: Use, fisher: Tensor, samples: Samples, grad_output: Tensor) -> None:
    def split_by_channel(tensor: Tensor) -> Tensor:
        if use.prefix == "Repeat":  # instance normalization: the samples are among the channels
            tensor = tensor.reshape(tensor.shape[1] // len(fisher), len(fisher), -1)
        tensor = samples.select(tensor)
        return tensor.reshape(*tensor.shape[:2], -1)

    node, normalized = use.node, None
    if not use.is_bias:
        x, is_training = node._saved_input, getattr(node, "_saved_training", False)
        eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
        mean = None if is_training else node._saved_running_mean
        variance = None if is_training else node._saved_running_var
        normalized = split_by_channel(
            F.batch_norm(x, mean, variance, training=is_training, eps=eps)
        )
    channel_fisher(fisher, normalized, split_by_channel(grad_output), samples.backend)


def accumulate_group_norm(use: Use, fisher: Tensor, samples: Samples, grad_output: Tensor) -> None:
    node, grads, normalized = use.node, samples.select(grad_output), None
    shape = *grads.shape[:2], -1
    if not use.is_bias:
        x, *statistics = map(
            samples.select, (node._saved_input, node._saved_result1, node._saved_result2)
        )
        mean, inverse_std = (t[..., None, None] for t in statistics)
        grouped = x.reshape(shape).unflatten(1, (mean.shape[1], -1))
        normalized = (grouped - mean).mul_(inverse_std).flatten(1, 2)
    channel_fisher(fisher, normalized, grads.reshape(shape), samples.backend)


def accumulate_layer_norm(use: Use, fisher: Tensor, samples: Samples, grad_output: Tensor) -> None:
    node, normalized = use.node, None
    if not use.is_bias:
        if hasattr(node, "_saved_result2"):
            x = (node._saved_input - node._saved_result1).mul_(node._saved_result2)
        else:  # RMS normalization
            x = node._saved_input * node._saved_result1
        normalized = samples.split_by_last_axis(x, fisher.numel())
    grads = samples.split_by_last_axis(grad_output, fisher.numel())
    channel_fisher(fisher.view(-1), normalized, grads, samples.backend)


def accumulate_embedding(
    lookups: list[Use], head: Use | None, fisher: Tensor, samples: Samples, *grad_outputs: Tensor
) -> None:
    """A token's row gets the sum e of the output gradients over its positions in one sample.

    If a linear `head` shares the weight and has the gradient h, (e + h)² = h² + e·(e + 2h), whose
    second term is zero outside the rows of that sample's tokens.
    """
    token_parts, grad_parts = [], []
    for lookup, grad_output in zip(lookups, grad_outputs, strict=False):
        indices = lookup.node._saved_indices[..., None]
        if lookup.node._saved_padding_idx < len(fisher):
            grad_output = grad_output * (indices != lookup.node._saved_padding_idx)
        token_parts.append(samples.split(indices).flatten(1))
        grad_parts.append(samples.split(grad_output).flatten(1, -2).to(fisher.dtype))
    tokens, grads = torch.cat(token_parts, 1), torch.cat(grad_parts, 1)
    sample_indices = torch.arange(len(tokens), device=tokens.device)[:, None]
    _, inverse = (sample_indices * len(fisher) + tokens).flatten().unique(return_inverse=True)
    # Each position gets the sum for its token, so that its gradient times that sum adds up to e².
    factors = torch.zeros_like(grads.flatten(0, 1)).index_add_(0, inverse, grads.flatten(0, 1))
    factors = factors[inverse].view_as(grads)
    if head:
        x, head_grads = split_linear_operands(head, samples, grad_outputs[-1])
        token_grads = head_grads[sample_indices, tokens].to(fisher.dtype)
        factors.baddbmm_(token_grads, x.mT.to(fisher.dtype), alpha=2)
        accumulate_linear(head, fisher, samples, grad_outputs[-1])
    fisher.index_add_(0, tokens.flatten(), factors.mul_(grads).flatten(0, 1))


def accumulate_broadcast(
    edge: Edge, parameter: nn.Parameter, fisher: Tensor, samples: Samples, grad_output: Tensor
) -> None:
    """Class tokens, position embeddings and scales: sum over all but the samples."""
    node, shape = edge.node, get_operand_shape(edge)
    if edge.operation == "Mul":
        grad_output = grad_output * (node._saved_self if edge.operand else node._saved_other)
    elif edge.operand and hasattr(node, "_saved_alpha"):
        grad_output = grad_output * node._saved_alpha
    kept_shape = [1] * (grad_output.dim() - len(shape)) + shape
    axis = int(samples.layout is Layout.SEQUENCE_FIRST)
    if len(kept_shape) <= axis or kept_shape[axis] != 1:
        raise UnsupportedLayoutError
    kept_shape[axis] = grad_output.shape[axis]
    grads = samples.split(grad_output.to(fisher.dtype).sum_to_size(kept_shape)).sum(1)
    source = GradientEdge(*node.next_functions[edge.operand])
    chunk_size = max(1, MAX_GRADIENT_NUMEL // max(math.prod(shape), parameter.numel()))
    for chunk in grads.reshape(len(grads), *shape).split(chunk_size):
        if not hasattr(source.node, "variable"):  # through the few operations on the parameter

            def backpropagate(grad: Tensor) -> Tensor:
                return torch.autograd.grad([source], [parameter], [grad], retain_graph=True)[0]

            chunk = torch.stack([backpropagate(grad).to_dense() for grad in chunk]).to(fisher.dtype)
        fisher += chunk.square().sum(0)


BATCH_NORMS = ("NativeBatchNorm", "NativeBatchNormLegitNoTraining", "CudnnBatchNorm")
RULES: dict[tuple[str, str, int], Callable[..., None]] = {  # by prefix, operation and operand
    **{(prefix, "Addmm", 2): accumulate_linear for prefix in ("T", "")},
    **{(prefix, "Mm", 1): accumulate_linear for prefix in ("T", "")},
    ("", "Addmm", 0): accumulate_linear_bias,
    **{
        (prefix, operation, operand): accumulate
        for prefixes, operations, accumulate in [
            ([""], ["Convolution"], accumulate_convolution),
            (["", "Repeat"], BATCH_NORMS, accumulate_batch_norm),
            ([""], ["NativeGroupNorm"], accumulate_group_norm),
            ([""], ["NativeLayerNorm", "FusedRmsNorm"], accumulate_layer_norm),
        ]
        for prefix in prefixes
        for operation in operations
        for operand in (1, 2)  # the weight and the bias
    },
}


def find_rule(parameter: nn.Parameter, paths: list[list[Edge]]) -> Rule | None:
    """The rule for a parameter with one path for each of its uses, if there is one."""
    lookups, others = [], []
    for path in paths:
        edges = [edge for edge in path if edge.operation != "ToCopy"]
        prefix = (
            edges[0].operation if len(edges) > 1 and edges[0].operation in ("T", "Repeat") else ""
        )
        edge = edges[bool(prefix)]
        use = Use(edge.node, edge.operand == 2, prefix)
        # One lookup may serve all samples, as that of the positions does.
        broadcast_edge = edges[0].operation == "Embedding" and find_broadcast_edge(path)
        if edges[0].operation == "Embedding" and not (
            broadcast_edge and is_shared_by_samples(broadcast_edge)
        ):
            if edge.node._saved_scale_grad_by_freq:
                return None
            lookups.append(use)
        else:
            others.append((use, RULES.get((prefix, edge.operation, edge.operand))))

    if (
        lookups
        and all(f is accumulate_linear and use.prefix == "T" for use, f in others)
        and len(others) < 2
    ):
        head = others[0][0] if others else None
        nodes = tuple(use.node for use in [*lookups, head] if use)
        return Rule("embedding", nodes, partial(accumulate_embedding, lookups, head))
    if len(paths) != 1:
        return None
    ((use, accumulate),) = others
    if accumulate:
        return Rule(
            accumulate.__name__.removeprefix("accumulate_"), (use.node,), partial(accumulate, use)
        )
    if broadcast := find_broadcast_edge(paths[0]):
        return Rule(
            "broadcast", (broadcast.node,), partial(accumulate_broadcast, broadcast, parameter)
        )
    return None


def find_broadcast_edge(path: list[Edge]) -> Edge | None:
    """Where a function of the parameter alone is first broadcast over a larger tensor."""
    for edge in path:
        is_elementwise = edge.operation in BROADCASTING_OPERATIONS
        if is_elementwise and get_operand_shape(edge) != get_output_shape(edge.node):
            return edge
        if sum(source is not None for source, _ in edge.node.next_functions) > 1:
            break
    return None


def is_shared_by_samples(edge: Edge) -> bool:
    """Whether the operand is broadcast along one of the two axes that can hold the samples."""
    shape, result_shape = get_operand_shape(edge), get_output_shape(edge.node)
    return (
        len(shape) < len(result_shape)
        or shape[0] != result_shape[0]
        or (len(shape) == 3 and shape[1] != result_shape[1])
    )


def get_operand_shape(edge: Edge) -> list[int]:
    return get_output_shape(*edge.node.next_functions[edge.operand])
