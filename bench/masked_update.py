"""python -m bench.masked_update: the generator's step, on one tensor."""

import torch

from tmn_ref.kernels.masked_update import MAX_GATE_LOGIT, OPERATOR

from .harness import DEVICE, BenchmarkFn, Flags, parse_flags
from .updates import Operands, benchmark_operator, build_fused_adam

SCALE, SPARSITY = 2.0, 0.01


def make_operands(size: int) -> Operands:
    grad, param, embedding = torch.randn(3, size, device=DEVICE)
    moment_names = [name for name in OPERATOR.operand_names if "exp_avg" in name]
    operands = {
        "grad": grad,
        "param": param,
        "embedding": embedding,
        "frozen": torch.rand_like(grad) < 0.5,
    }
    return operands | dict.fromkeys(moment_names, torch.zeros_like(grad))


def build_eager(operands: Operands) -> BenchmarkFn:
    grad, param, embedding, frozen = (operands[k] for k in ("grad", "param", "embedding", "frozen"))
    adam, is_free, limit = (
        build_fused_adam(param, embedding),
        (~frozen).float(),
        int(MAX_GATE_LOGIT),
    )
    param.grad = grad

    def step() -> None:
        gate = (embedding * SCALE).clamp_(-limit, limit).sigmoid_()
        embedding.grad = (grad * param).addcmul_(is_free, gate, value=SPARSITY)
        embedding.grad *= torch.rsub(gate, SCALE, alpha=SCALE)
        before = param.clone()
        adam.step()
        torch.where(frozen, before, param, out=param)

    return step


def main(flags: Flags) -> None:
    benchmark_operator(
        OPERATOR,
        (SCALE, SPARSITY),
        build_eager=build_eager,
        make_operands=make_operands,
        training_size=160_000,  # G at MNIST's tenth task
        bytes_per_weight=53,
        flags=flags,
    )


if __name__ == "__main__":
    main(parse_flags())
