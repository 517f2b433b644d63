import pytest

from tmn_ref.runs.metrics import compute_forgetting
from tmn_ref.study.tables import compute_mean_and_sem


def test_mean_sem_and_forgetting():
    assert compute_mean_and_sem([1, 3, None]) == (2, pytest.approx(1), 2)
    matrix = [[90], [95, 80], [85, 78, 99]]
    assert (
        compute_forgetting({"tasks": [{"task_accuracies": row} for row in matrix]}) == (10 + 2) / 2
    )
