"""python -m bench: every benchmark, on the GPU if there is one. The slowest comes last."""

from . import consolidated_update, conv_fisher, fisher, masked_update, optim, train
from .harness import parse_flags

flags = parse_flags()
for benchmark in optim, masked_update, consolidated_update, conv_fisher, train, fisher:
    benchmark.main(flags)
