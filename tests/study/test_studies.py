"""Our own studies run, on a few images."""

import pytest
from helpers import make_tiny_config, write_classes

from tmn_ref.study import ablation, lda


@pytest.fixture(scope="module")
def data(tmp_path_factory, mnist):
    classes = {name: mnist[0][name][:30] for name in "01"}
    return str(write_classes(tmp_path_factory.mktemp("data"), classes))


def test_the_ablation_has_a_row_for_each_variant(data, tmp_path, capsys, monkeypatch):
    assert ablation.MODEL_CLASSES.keys() <= ablation.VARIANTS.keys()
    monkeypatch.setattr(ablation, "VARIANTS", {"no noise": {"noise": 0.0}, "no growth": {}})
    arguments = ["--out", str(tmp_path), "--dataset=folder", "--data", data, "--steps=2"]
    ablation.main(arguments)
    first_output = capsys.readouterr().out
    titles = [line.split(" | ")[0][2:] for line in first_output.splitlines()[2:]]
    assert titles == ["no noise", "no growth"]
    monkeypatch.setattr(ablation.Model, "learn", None)  # a second call trains nothing
    ablation.main(arguments)
    assert capsys.readouterr().out == first_output


def learn_two_tasks(model_class, mnist, encoder):
    """G after each task."""
    model, generators = model_class(make_tiny_config(encoder=encoder)), []
    for name in "01":
        model.learn({name: mnist[0][name][:20]})
        generators.append(model.networks.generator)
    return generators


@pytest.mark.parametrize("encoder", ["pixels", "patches"])
def test_without_the_gate_a_new_task_changes_frozen_weights(mnist, encoder):
    before, after = learn_two_tasks(ablation.UngatedModel, mnist, encoder)
    old, is_frozen = before.weights[0], before.get_frozen_masks()[0]
    assert (after.weights[0][:, : old.shape[1]] != old)[is_frozen].any()


def test_without_growth_the_generator_keeps_its_size(mnist):
    before, after = learn_two_tasks(ablation.FixedSizeModel, mnist, "pixels")
    assert [w.shape for w in before.weights] == [w.shape for w in after.weights]


def test_lda_separates_two_digits(data, capsys):
    lda.main(["folder", "--data", data])
    assert capsys.readouterr().out.startswith("LDA on patches features: 100.00%")
