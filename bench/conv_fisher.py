"""python -m bench.conv_fisher: one layer's Fisher, against its ordinary weight gradient.

That gradient, by cuBLAS or cuDNN on a GPU, has the same products. With `--size full` on a GPU,
each layer is also timed with other tiles.
"""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from torch.nn.grad import conv2d_weight

from tmn_ref.kernels import fisher
from tmn_ref.kernels.fisher import ConvParams, TileConfig
from tmn_ref.runtime import full_precision

from .harness import DEVICE, IS_GPU, BenchmarkFn, Flags, Report, compare_methods, parse_flags

LAYERS = {  # channels in and out, input height and width, kernel size, groups
    "linear 768×3072, 197 tokens": (768, 3072, 197, 1, 1, 1),
    "1×1, 1024×256 at 14": (1024, 256, 14, 14, 1, 1),
    "3×3, 256 at 14": (256, 256, 14, 14, 3, 1),
    "3×3, 64 at 56": (64, 64, 56, 56, 3, 1),
    "grouped 3×3, 256 at 28": (256, 256, 28, 28, 3, 32),
    "depthwise 7×7, 96 at 56": (96, 96, 56, 56, 7, 96),
}
TILE_CONFIGS = [
    TileConfig(*values)
    for values in [
        *[(64, 64, 32, 4, 4), (64, 64, 64, 4, 3), (128, 64, 32, 4, 4), (128, 64, 32, 8, 3)],
        *[(64, 128, 32, 4, 4), (128, 128, 32, 8, 4), (128, 128, 64, 8, 3)],
    ]
]


def benchmark_layer(
    title: str, dtype: torch.dtype, configs: list[TileConfig], report: Report
) -> None:
    in_channels, out_channels, height, width, size, groups = LAYERS[title]
    x, grad_output = (
        torch.randn(
            64 if IS_GPU else 4, height, width, channels, device=DEVICE, dtype=dtype
        ).movedim(3, 1)
        for channels in (in_channels, out_channels)
    )
    conv = ConvParams(padding=(size // 2, size // 2), groups=groups)
    expected = torch.zeros(out_channels, in_channels // groups, size, size, device=DEVICE).double()
    fisher.conv_fisher(expected, x[:4], grad_output[:4], conv)

    def build_ours(config: TileConfig | None) -> BenchmarkFn:
        total, select = torch.zeros_like(expected).float(), fisher.select_tile_config

        def run(count: int = len(x)) -> None:
            with patch.object(
                fisher, "select_tile_config", (lambda *_: config) if config else select
            ):
                fisher.conv_fisher(total, x[:count], grad_output[:count], conv)

        run(4)
        if not (error := (total - expected).norm() / expected.norm()) < 1e-4:
            raise ValueError(f"its relative error is {error:.1e}")
        return run if config else partial(fisher.conv_fisher, total, x, grad_output, conv)

    gradient = partial(conv2d_weight, x, expected.shape, grad_output, *conv)
    if size == 1:
        gradient = partial(
            torch.mm, grad_output.movedim(1, 3).flatten(0, 2).T, x.movedim(1, 3).flatten(0, 2)
        )
    builders: dict[str, Callable[[], BenchmarkFn]] = {
        "ours": partial(build_ours, None),
        "lower bound": partial(partial, gradient),
    }
    builders |= {f"tiles {tuple(c)}": partial(build_ours, c) for c in configs if groups == 1}
    report.add_rows(compare_methods(f"{title}, {str(dtype)[6:]}", builders, min_seconds=0.2))


@full_precision()
def main(flags: Flags) -> None:
    report = Report("conv_fisher", flags.out)
    configs = TILE_CONFIGS if IS_GPU and flags.size == "full" else []
    for title in filter(flags.selects, list(LAYERS)[: 1 if flags.size == "small" else None]):
        for dtype in [torch.bfloat16, torch.float32] if IS_GPU else [torch.float32]:
            benchmark_layer(title, dtype, configs, report)
    report.save_plot()


if __name__ == "__main__":
    main(parse_flags())
