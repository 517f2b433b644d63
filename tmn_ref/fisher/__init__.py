"""The exact diagonal Fisher of any model. `diagonal.py` tells how."""

from .diagonal import fisher_diagonal

__all__ = ["fisher_diagonal"]
