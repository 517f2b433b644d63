"""In a clone, the kernels are in the top-level `kernels/`. An install puts that directory here."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "kernels")]
