"""Two variants of Adam on fused kernels, for TMN or any other training loop, and schedules."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .kernels.adam import AdamStepParams, clamp_to_finite, store_with_stochastic_rounding, upcast
from .kernels.backend import Backend, resolve_backend
from .kernels.consolidated_update import consolidated_update
from .kernels.masked_update import masked_update
from .kernels.multi_tensor import Plan, validate_dtype
from .sharding import gather_shards, get_local_shard, match_sharding, unwrap_shards

Group = dict[str, Any]
State = dict[str, Any]
Columns = dict[str, list[Any]]
NamedTensors = Mapping[str, Tensor] | Mapping[Tensor, Tensor]
UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable")
IMPLEMENTATION_HINTS = ("foreach", "fused", "capturable")  # they do not change Adam's result


class FusedAdam(torch.optim.Optimizer):
    """The base of both optimizers. Its state is that of `torch.optim.Adam`, and can be edited."""

    state_names: tuple[str, ...] = ("step", "exp_avg", "exp_avg_sq")
    capturable = False

    def __init__(
        self, params: Iterable[Any], defaults: Group, backend: Backend, options: Group
    ) -> None:
        if unknown := options.keys() - {*UNSUPPORTED_OPTIONS, *IMPLEMENTATION_HINTS}:
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}")
        self.backend = backend
        self.capturable = bool(options.get("capturable"))
        self._plans: dict[int, Plan] = {}
        self._validate_group(defaults | options | {"params": []})
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        # Unwrapped: its decorator imports torch's compiler, which takes a second and 100 MB.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)
        try:
            self._validate_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def minimise(self, loss: Tensor) -> Tensor:
        """`zero_grad`, `loss.backward` and `step`. Returns the detached loss."""
        self.zero_grad()
        loss.backward()
        self.step()
        return loss.detach()

    def step_on_loss(self, loss: Tensor) -> Tensor:
        """Like `minimise`, but the backward pass is restricted to this optimizer's parameters.

        It skips the weight gradients of other networks in `loss`, and runs no gradient hook.
        """
        params = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        grads = torch.autograd.grad(loss, params, allow_unused=True)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        self.step()
        for param in params:
            param.grad = None
        return loss.detach()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient."""
        loss = torch.enable_grad()(closure)() if closure else None
        if torch.compiler.is_compiling():  # the kernels are fused already, and cannot be traced
            torch.compiler.disable(self._update_groups)()
        else:
            self._update_groups()
        return loss

    def _update_groups(self) -> None:
        for index, group in enumerate(self.param_groups):
            params, grads = group["params"], [p.grad for p in group["params"]]
            params = [p for p, grad in zip(params, grads, strict=True) if grad is not None]
            if not params:
                continue
            self._reject_unsupported_options(group)
            states = [self.state[p] for p in params]
            if not all(states):
                for param in params:
                    self._init_state(param)
            columns = {name: [state.get(name) for state in states] for name in self.state_names}
            columns |= {"param": params, "grad": [grad for grad in grads if grad is not None]}
            lr, (beta1, beta2) = group["lr"], group["betas"]
            adam = AdamStepParams(
                lr.reshape(()) if isinstance(lr, Tensor) and lr.dim() else lr,
                (float(beta1), float(beta2)),
                float(group["eps"]),
                float(group["weight_decay"]),
                group["decoupled_weight_decay"],
            )
            self._plans[index] = self._update(columns, adam, group, self._plans.get(index))

    def _update(
        self, columns: Columns, adam: AdamStepParams, group: Group, plan: Plan | None
    ) -> Plan:
        raise NotImplementedError

    def _init_state(self, param: Tensor) -> State:
        """Add the entries that `param`'s state lacks."""
        state = self.state[param]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        add_zeros(state, param, ["exp_avg", "exp_avg_sq"])
        return state

    def _map_to_parameters(self, tensors: NamedTensors, argument: str) -> dict[Tensor, Tensor]:
        """Resolve keys that are names or parameters, and check each tensor's shape."""
        params = {p for group in self.param_groups for p in group["params"]}
        known: dict[Any, Tensor] = dict(getattr(tensors, "parameters", {}))  # of a FisherDiagonal
        for group in self.param_groups:
            known.update(zip(group.get("param_names", ()), group["params"], strict=False))
        mapped = {}
        for key, tensor in tensors.items():
            param = key if isinstance(key, Tensor) else known.get(key)
            if param is None and "param_names" not in self.param_groups[0]:
                raise ValueError(
                    f"{argument} has the key {key!r}, but the optimizer has no names: construct it "
                    "from named_parameters(), or use the parameters themselves as keys"
                )
            if param is None or param not in params:
                raise ValueError(
                    f"{argument} has the key {describe_key(key)}, which is not in the optimizer"
                )
            if tensor.shape != param.shape:
                raise ValueError(
                    f"{argument}[{describe_key(key)}] must have the shape {tuple(param.shape)}, "
                    f"got {tuple(tensor.shape)}"
                )
            mapped[param] = tensor
        return mapped

    def _validate_group(self, group: Group) -> None:
        self._reject_unsupported_options(group)
        for name in group.keys() & {"lr", "eps", "weight_decay", "strength", "sparsity"}:
            if isinstance(group[name], Tensor) and group[name].numel() != 1:
                raise ValueError(f"{name} must have one element, got {tuple(group[name].shape)}")
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"{name} must be finite and non-negative, got {group[name]}")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two values in [0, 1), got {group['betas']}")
        for param in group["params"]:
            resolve_backend(self.backend, param.device)
            if param.requires_grad:
                validate_dtype(param)

    def _reject_unsupported_options(self, group: Group) -> None:
        for name in UNSUPPORTED_OPTIONS:
            if group.get(name):
                raise ValueError(f"{type(self).__name__} does not support {name}={group[name]}")

    def __getstate__(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        public.pop("step", None)  # a scheduler's wrapper, bound to this object
        return public

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too, possibly with the state of `torch.optim.Adam`."""
        defaults = {"weight_decay": 0.0, "decoupled_weight_decay": False}
        defaults |= state.get("defaults") or self.defaults
        # A checkpoint without this option is from before it existed, and so had coupled decay.
        groups = [defaults | {"decoupled_weight_decay": False} | g for g in state["param_groups"]]
        for group in groups:
            self._validate_group(group | {"params": []})
        state = state | {"param_groups": groups, "defaults": defaults}
        super().__setstate__(state)
        self._plans = {}
        for param in [p for group in self.param_groups for p in group["params"]]:
            entries = self.state.get(param, {})
            for name in entries.keys() & self.state_names:  # in the layout that the kernels need
                value = entries[name]
                if name == "step":  # one tensor may have served several parameters
                    entries[name] = torch.tensor(
                        float(value), dtype=torch.float32, device=param.device
                    )
                elif (
                    value is not None
                    and value.shape == param.shape
                    and value.stride() != param.stride()
                ):
                    entries[name] = torch.empty_like(param).copy_(value)


class ConsolidatedAdam(FusedAdam):
    """Adam or AdamW with the penalty of elastic weight consolidation, strength·Σ F·(θ − θ*)².

    Until `consolidate` is called it has no penalty, and no memory for one.

    Args:
        params: Parameters, (name, parameter) pairs or groups: float32, float64 or bfloat16.
        lr, betas, eps, weight_decay, decoupled_weight_decay: As in `torch.optim.Adam`.
        strength: λ. Like the options above, it can differ by group.
        track_path: Sum each weight's contribution to the decrease of the loss in
            `state[p]["path"]`, for synaptic intelligence.
        backend: "auto", "triton", "numba" or "torch".
        **adam_options: `foreach` and `fused` are ignored. `capturable=True` allocates the Fisher
            at once, so that a CUDA graph captured before `consolidate` follows it. `amsgrad`,
            `maximize` and `differentiable` must be False.
    """

    state_names = (*FusedAdam.state_names, "fisher", "anchor", "path")
    was_captured = False
    consolidation_count = 0

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
        strength: float = 1.0,
        track_path: bool = False,
        backend: Backend = "auto",
        **adam_options: Any,
    ) -> None:
        self.track_path = track_path
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"decoupled_weight_decay": decoupled_weight_decay, "strength": strength}
        super().__init__(params, defaults, backend, adam_options)

    @torch.no_grad()
    def consolidate(
        self, fisher: NamedTensors, *, accumulate: bool = False, anchors: NamedTensors | None = None
    ) -> None:
        """From now on, each step adds 2·strength·F·(θ − θ*) to the gradient.

        Args:
            fisher: F for each parameter to protect, by name or by parameter, in its shape.
            accumulate: Add `fisher` to the earlier F. By default it replaces all of it.
            anchors: θ*, keyed likewise. The default for each parameter is its current value.
        """
        importances = self._map_to_parameters(fisher, "fisher")
        targets = self._map_to_parameters(anchors or {}, "anchors")
        for key, value in fisher.items():
            if not gather_shards((value.isfinite() & (value >= 0)).all()):
                raise ValueError(f"fisher[{describe_key(key)}] must be finite and non-negative")
        for key, value in (anchors or {}).items():
            if not gather_shards(value.isfinite().all()):
                raise ValueError(f"anchors[{describe_key(key)}] must be finite")
        if self.was_captured and any(
            self.state.get(p, {}).get("fisher") is None for p in importances
        ):
            raise RuntimeError(
                "a CUDA graph was captured without a Fisher, and would ignore this one: "
                "construct the optimizer with capturable=True"
            )
        for param in [p for group in self.param_groups for p in group["params"]]:
            if not (param.requires_grad or param in importances or param in self.state):
                continue
            state = self._init_state(param)
            if param in importances:  # in place, like the rest: a CUDA graph holds the address
                add_zeros(state, param, ["fisher", "anchor"])
                total = upcast(match_sharding(importances[param], param))
                total = total + state["fisher"] if accumulate else total
                self.consolidation_count += 1  # it seeds the rounding to bfloat16
                seed = torch.tensor(self.consolidation_count)
                store_with_stochastic_rounding(
                    get_local_shard(state["fisher"]), get_local_shard(total), seed
                )
            elif state.get("fisher") is not None and not accumulate:
                state["fisher"].zero_()
            if state.get("anchor") is not None:
                anchor = match_sharding(targets.get(param, param), param)
                state["anchor"].copy_(clamp_to_finite(anchor))

    @torch.no_grad()
    def compute_penalty(self) -> Tensor:
        """strength·Σ F·(θ − θ*)², 0-d, for logging. Under FSDP2 all ranks must call it."""
        total = torch.zeros((), device=self.param_groups[0]["params"][0].device)
        for group in self.param_groups:
            for param in group["params"]:
                if (state := self.state.get(param, {})).get("fisher") is not None:
                    terms = (
                        state["fisher"]
                        * (clamp_to_finite(upcast(param)) - state["anchor"]).square()
                    )
                    total = total + group["strength"] * gather_shards(terms.sum()).to(total.device)
        return total

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        # torch.distributed.checkpoint loads only the keys that the new optimizer has, and requires
        # each of them. Its flattened form even looks for them in `self.state`.
        if "torch.distributed.checkpoint" in sys.modules:
            for state in self.state.values():
                if "exp_avg" in state:
                    state.setdefault("fisher", None)
                    state.setdefault("anchor", None)
            state_dict["state"] = {key: dict(state) for key, state in state_dict["state"].items()}
            for state in state_dict["state"].values():
                if "exp_avg" in state:
                    add_zeros(state, state["exp_avg"], ["fisher", "anchor"])
        return state_dict

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.was_captured = False
        for param in [
            p for group in self.param_groups for p in group["params"] if self.state.get(p)
        ]:
            entries = self.state[param]
            if entries.get("fisher") is not None and not gather_shards(entries["fisher"].any()):
                del entries["fisher"]
                if "path" not in entries:
                    entries.pop("anchor", None)
            self._init_state(param)

    def _init_state(self, param: Tensor) -> State:
        state = super()._init_state(param)
        if (self.track_path or self.capturable) and state.get("anchor") is None:
            state["anchor"] = clamp_to_finite(param.detach())
        add_zeros(state, param, ["path"] * self.track_path + ["fisher"] * self.capturable)
        return state

    def _update(
        self, columns: Columns, adam: AdamStepParams, group: Group, plan: Plan | None
    ) -> Plan:
        self.was_captured |= (
            columns["param"][0].is_cuda and torch.cuda.is_current_stream_capturing()
        )
        return consolidated_update(
            unwrap_shards(columns), adam, group["strength"], self.backend, plan
        )


class MaskedAdam(FusedAdam):
    """Adam or AdamW for weights that a network uses as w·σ(scale·e), some of them frozen.

    Args:
        params: Parameters, (name, parameter) pairs or groups: float32, float64 or bfloat16.
        lr, betas, eps, weight_decay, decoupled_weight_decay: As in `torch.optim.Adam`.
        embeddings: The e of each masked parameter, by name, in its shape and dtype. They need no
            gradient: a step derives it from w's, and updates them in place.
        frozen: Boolean masks of the weights that must not change, by name.
        scale: What the network last used. Share a 0-d tensor with it, or set `optimizer.scale`.
        sparsity: The weight in the loss of the mean of σ(scale·e) over the weights not frozen.
        backend: "auto", "triton", "numba" or "torch".
        **adam_options: `foreach`, `fused` and `capturable` are ignored. `amsgrad`, `maximize` and
            `differentiable` must be False.
    """

    state_names = (*FusedAdam.state_names, "embedding_exp_avg", "embedding_exp_avg_sq")
    _free_count_cache: tuple[Any, int, list[Tensor]] = None, 0, []

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
        embeddings: NamedTensors | None = None,
        frozen: NamedTensors | None = None,
        scale: float | Tensor = 1.0,
        sparsity: float = 0.0,
        backend: Backend = "auto",
        **adam_options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"decoupled_weight_decay": decoupled_weight_decay, "sparsity": sparsity}
        super().__init__(params, defaults, backend, adam_options)
        self.scale = scale
        self.embeddings = self._map_to_parameters(embeddings or {}, "embeddings")
        self.frozen = self._map_to_parameters(frozen or {}, "frozen")
        trainable = {p for group in self.param_groups for p in group["params"] if p.requires_grad}
        if not trainable.isdisjoint(self.embeddings.values()):
            raise ValueError("an embedding in params would be trained twice: make it a buffer")
        for argument, tensors in ("embeddings", self.embeddings), ("frozen", self.frozen):
            for param, tensor in tensors.items():
                dtype = torch.bool if argument == "frozen" else param.dtype
                expected = dtype, param.device, getattr(param, "placements", "not sharded")
                actual = tensor.dtype, tensor.device, getattr(tensor, "placements", "not sharded")
                if actual != expected:
                    raise ValueError(f"a tensor in {argument} must be {expected}, got {actual}")

    def _count_free_weights(self) -> int:
        """Eq. 9's denominator. It is counted again only when the caller has changed a mask."""
        masks = [self.frozen[p] for p in self.embeddings if p in self.frozen]
        versions = [(id(mask), mask._version) for mask in masks]
        if versions != self._free_count_cache[0]:
            frozen_count = sum(int(gather_shards(mask.sum())) for mask in masks)
            free_count = sum(p.numel() for p in self.embeddings) - frozen_count
            self._free_count_cache = versions, free_count, masks  # alive, so that no id is reused
        return self._free_count_cache[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for param in [p for p in self.embeddings if self.state.get(p)]:
            self._init_state(param)

    def _init_state(self, param: Tensor) -> State:
        state = super()._init_state(param)
        if param in self.embeddings:
            add_zeros(state, param, ["embedding_exp_avg", "embedding_exp_avg_sq"])
        return state

    def _update(
        self, columns: Columns, adam: AdamStepParams, group: Group, plan: Plan | None
    ) -> Plan:
        columns["embedding"] = list(map(self.embeddings.get, columns["param"]))
        columns["frozen"] = list(map(self.frozen.get, columns["param"]))
        sparsity = group["sparsity"] and group["sparsity"] / max(1, self._count_free_weights())
        return masked_update(unwrap_shards(columns), adam, self.scale, sparsity, self.backend, plan)


def add_zeros(state: State, like: Tensor, names: Iterable[str]) -> None:
    for name in names:
        if state.get(name) is None:
            state[name] = torch.zeros_like(like)


def describe_key(key: str | Tensor) -> str:
    return repr(key) if isinstance(key, str) else f"<tensor of shape {tuple(key.shape)}>"


class Schedule:
    """Values that change from step to step, as 0-d tensors that `advance` overwrites.

    Its step index is on the device too, so a CUDA graph advances it.
    """

    def __init__(self, columns: Mapping[str, Tensor], device: torch.device) -> None:
        self._table = torch.stack(list(columns.values()), 1).to(device)  # (steps, columns)
        self._step_index = torch.zeros(1, dtype=torch.long, device=device)
        self._row = self._table[:1].clone()
        self._current_values = dict(zip(columns, self._row[0].unbind(), strict=True))

    def __getitem__(self, name: str) -> Tensor:
        return self._current_values[name]

    def advance(self) -> None:
        """Call it before each step, the first included."""
        self._row.copy_(self._table.index_select(0, self._step_index))
        self._step_index += 1


def compute_linear_decay(step_count: int, fraction: float) -> Tensor:
    """A factor for each step: 1, then falling towards 0 over the last `fraction` of them."""
    remaining = torch.arange(step_count, 0, -1)
    return (remaining / max(1, fraction * step_count)).clamp(max=1)
