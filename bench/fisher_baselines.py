"""Every other way to get a model's diagonal Fisher. Each builds its method on a copy of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .harness import IS_GPU

Fisher = dict[str, Tensor]
Method = Callable[[Tensor, Tensor], Fisher]


def compute_loss(outputs: Any, labels: Tensor) -> Tensor:
    """The cross-entropy, summed over samples and tokens."""
    logits = getattr(outputs, "logits", outputs)
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")


def build_loop(model: nn.Module) -> Method:
    names, parameters = zip(*model.named_parameters(), strict=True)

    def compute_fisher(x: Tensor, y: Tensor) -> Fisher:
        totals = [torch.zeros_like(p) for p in parameters]
        for i in range(len(x)):
            loss = compute_loss(model(x[i : i + 1]), y[i : i + 1])
            grads = torch.autograd.grad(loss, parameters)
            torch.foreach.addcmul_(totals, grads, grads, value=1 / len(x))
        return dict(zip(names, totals, strict=True))

    return compute_fisher


def run_in_chunks(compute_sums: Method, model: nn.Module) -> Method:
    """These baselines hold a gradient for each sample. Chunks bound that, and are faster."""
    size = sum(p.numel() for p in model.parameters())
    cpu_chunk_size = 64 if size < 1e6 else 16 if size < 4e6 else 8 if size < 3e7 else 2
    chunk = 2 ** (2**32 // size).bit_length() // 2 if IS_GPU else cpu_chunk_size

    def compute_fisher(x: Tensor, y: Tensor) -> Fisher:
        totals: Fisher = {}
        for part in zip(x.split(chunk), y.split(chunk), strict=True):
            for name, value in compute_sums(*part).items():
                totals[name] = totals[name].add_(value) if name in totals else value
        return {name: total / len(x) for name, total in totals.items()}

    return compute_fisher


def build_vmap(model: nn.Module, compiled: bool = False) -> Method:
    model.to(memory_format=torch.contiguous_format)  # vmap fails on channels last
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def compute_sample_loss(parameters: Fisher, x: Tensor, y: Tensor) -> Tensor:
        return compute_loss(torch.func.functional_call(model, parameters, x[None]), y[None])

    def compute_sums(x: Tensor, y: Tensor) -> Fisher:
        grads = torch.vmap(torch.func.grad(compute_sample_loss), (None, 0, 0))(parameters, x, y)
        return {name: grad.square().sum(0) for name, grad in grads.items()}

    return run_in_chunks(
        torch.compile(compute_sums, dynamic=False) if compiled else compute_sums, model
    )


def build_opacus(model: nn.Module) -> Method:
    from opacus import GradSampleModule

    disable_inplace(model).to(memory_format=torch.contiguous_format)  # or it is wrong
    for layer in model.modules():  # its hooks run only in training mode
        layer.training = not isinstance(layer, nn.BatchNorm2d | nn.Dropout)
    wrapped = GradSampleModule(model, loss_reduction="sum")

    def compute_sums(x: Tensor, y: Tensor) -> Fisher:
        wrapped.zero_grad(set_to_none=True)
        compute_loss(wrapped(x), y).backward()
        return {n: vars(p)["grad_sample"].square_().sum(0) for n, p in model.named_parameters()}

    return run_in_chunks(compute_sums, model)


def build_backpack(model: nn.Module) -> Method:
    import backpack

    for layer in disable_inplace(model).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            backpack.extend(layer)
        elif isinstance(layer, nn.GroupNorm):  # BackPACK cannot do these, so they are left out
            layer.requires_grad_(False)

    def compute_sums(x: Tensor, y: Tensor) -> Fisher:
        model.zero_grad()
        with backpack.backpack(backpack.extensions.SumGradSquared()):
            compute_loss(model(x), y).backward()
        return {
            n: vars(p)["sum_grad_squared"] for n, p in model.named_parameters() if p.requires_grad
        }

    return run_in_chunks(compute_sums, model)


def build_nngeometry(model: nn.Module) -> Method:
    from nngeometry.backend import TorchHooksJacobianBackend
    from nngeometry.layercollection import LayerCollection
    from nngeometry.object import PMatDiag, PVector

    layers = LayerCollection.from_model(
        disable_inplace(model).to(memory_format=torch.contiguous_format)
    )
    jacobians = TorchHooksJacobianBackend(
        model=model,
        layer_collection=layers,
        function=lambda x, y: F.cross_entropy(model(x), y, reduction="none")[:, None],
    )
    names = {id(p): name for name, p in model.named_parameters()}
    modules = layers.get_layerid_module_maps(model)[0]

    def compute_sums(x: Tensor, y: Tensor) -> Fisher:
        flat = PMatDiag(generator=jacobians, examples=(x, y)).get_diag() * len(x)
        parts = PVector(layers, vector_repr=flat).to_dict()
        pairs = (zip(modules[key].parameters(), parts[key], strict=False) for key in parts)
        return {names[id(p)]: value for pair in pairs for p, value in pair}

    return run_in_chunks(compute_sums, model)


def disable_inplace(model: nn.Module) -> nn.Module:
    """Hooks cannot follow an in-place activation."""
    for layer in model.modules():
        if isinstance(layer, nn.ReLU | nn.LeakyReLU):
            layer.inplace = False
    return model
