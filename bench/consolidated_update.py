"""python -m bench.consolidated_update: the step of D' or C, on one tensor."""

import torch

from tmn_ref.kernels.consolidated_update import OPERATOR

from .harness import DEVICE, BenchmarkFn, Flags, parse_flags
from .updates import Operands, benchmark_operator, build_fused_adam

STRENGTH = 0.5


def make_operands(size: int) -> Operands:
    grad, param, anchor, fisher = torch.randn(4, size, device=DEVICE)
    moments = dict.fromkeys(["exp_avg", "exp_avg_sq"], torch.zeros_like(grad))
    return moments | {"grad": grad, "param": param, "fisher": fisher.abs(), "anchor": anchor}


def build_eager(operands: Operands) -> BenchmarkFn:
    grad, param, fisher, anchor = (operands[name] for name in ("grad", "param", "fisher", "anchor"))
    adam = build_fused_adam(param)

    def step() -> None:
        param.grad = torch.addcmul(grad, fisher, param - anchor, value=2 * STRENGTH)
        adam.step()

    return step


def main(flags: Flags) -> None:
    benchmark_operator(
        OPERATOR,
        (STRENGTH,),
        build_eager=build_eager,
        make_operands=make_operands,
        training_size=48_000,  # D or C on MNIST
        bytes_per_weight=36,
        flags=flags,
    )


if __name__ == "__main__":
    main(parse_flags())
