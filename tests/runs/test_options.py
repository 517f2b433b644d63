import pytest

from tmn_ref.runs.options import DataOptions, split_into_tasks


def test_tasks_follow_the_sizes_and_order_asked_for():
    names = list("abcdef")
    options = DataOptions(classes_per_task=(1, 2), class_order=("f", "c"))
    assert split_into_tasks("mnist", names, options) == [["f"], ["c", "a"], ["b", "d"], ["e"]]
    (shuffled,) = split_into_tasks("folder", names, DataOptions(order_seed=1))
    assert sorted(shuffled) == names != shuffled
    with pytest.raises(ValueError, match="'z'"):
        split_into_tasks("mnist", names, DataOptions(class_order=("z",)))
