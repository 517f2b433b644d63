import pytest

from tmn_ref.data.inputs import Splits
from tmn_ref.runs.options import DataOptions, split_into_tasks
from tmn_ref.runs.paper_results import identify_protocol


def get_protocol(train, test, **flags):
    options = DataOptions(**flags)
    tasks = split_into_tasks("mnist", list(train), options)
    return identify_protocol("mnist", options, tasks, Splits(train, test))


@pytest.mark.parametrize(
    "flags", [{"validate": True}, {"classes_per_task": (2,)}, {"order_seed": 1}]
)
def test_only_the_papers_tasks_have_its_protocol(mnist, flags):
    assert get_protocol(*mnist) == "original" and get_protocol(*mnist, **flags) is None


def test_other_images_in_mnists_files_are_not_mnist(mnist):
    assert get_protocol(mnist[0], {name: ~x for name, x in mnist[1].items()}) is None
