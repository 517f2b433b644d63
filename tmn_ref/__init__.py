"""Triple Memory Networks: learn image classes one task after another, keeping no old image."""

# Lazy, so that `--help` and an invalid flag do not wait for torch.
lazy from .config import Config
lazy from .fisher import fisher_diagonal
lazy from .optim import ConsolidatedAdam, MaskedAdam
lazy from .tmn import TMN

__all__ = ["TMN", "Config", "ConsolidatedAdam", "MaskedAdam", "fisher_diagonal"]
