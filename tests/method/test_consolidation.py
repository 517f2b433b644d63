import pytest
import torch
import torch.nn.functional as F
from helpers import InspectableTMN, make_tiny_config, make_tiny_model

from tmn_ref import Config, ConsolidatedAdam
from tmn_ref.method.backbones import Backbone
from tmn_ref.method.classifier import Classifier
from tmn_ref.method.consolidation import (
    SI_DAMPING,
    compute_clipping_weights,
    compute_si_importance,
    update_importance,
)
from tmn_ref.method.replay import ClassBalancedBuffer


def compute_drift(before, after, key):
    """Σ F·(θ − θ*)², the penalty of eq. 1 and 4 without its λ."""
    old, new = (model.get_state()["networks"][key] for model in (before, after))
    importance = before.get_state()["importance"][key]
    return float(sum((f * (new[name] - old[name]) ** 2).sum() for name, f in importance.items()))


@pytest.mark.parametrize("rule", ["ewc", "si"])
def test_drift_of_important_weights_falls_as_lambda_rises(get_digits, rule):
    first = InspectableTMN(Config(steps=25, batch=32, fisher_samples=128, consolidation=rule))
    first.learn(*get_digits(*"3479"))
    drifts = {"aux": [], "classifier": []}
    for factor in 0, 1, 100:  # 1 is the default strength
        strengths = {
            f"{k}_strength": factor * getattr(first.config, f"{k}_strength") for k in drifts
        }
        model = InspectableTMN.from_state(first.get_state(), **strengths)
        model.learn(*get_digits("2"))
        for key in drifts:
            drifts[key].append(compute_drift(first, model, key))
    for off, default, strong in drifts.values():
        assert 0.9 * off > default > strong > 0


@pytest.mark.parametrize(
    ("settings", "protected"),
    [
        ({}, {"aux", "classifier"}),
        ({"consolidate": "aux"}, {"aux"}),
        ({"consolidate": "classifier"}, {"classifier"}),
        ({"consolidation": "none"}, set()),
        ({"method": "dgmw"}, set()),
    ],
)
def test_variants_consolidate_the_backbones_that_they_name(get_digits, settings, protected):
    model = make_tiny_model(**settings)
    model.learn(*get_digits("0"))
    after_one_class = model.get_state()["importance"].values()
    assert not any(f.any() for importance in after_one_class for f in importance.values())
    model.learn(*get_digits("1"))
    importance = model.get_state()["importance"]
    assert {network_name for network_name, each in importance.items() if each} == protected
    for network_name in protected:
        assert all(
            name.startswith("backbone.") and f.any() for name, f in importance[network_name].items()
        )


def test_each_strength_constrains_its_own_network(get_digits):
    first = make_tiny_model(steps=10)
    first.learn(*get_digits("0", "1"))
    models = {}
    for network_name in "aux", "classifier":
        strengths = {"aux_strength": 0, "classifier_strength": 0, f"{network_name}_strength": 1e7}
        models[network_name] = InspectableTMN.from_state(first.get_state(), **strengths)
        models[network_name].learn(*get_digits("2"))
    for network_name, other in ("aux", "classifier"), ("classifier", "aux"):
        assert compute_drift(first, models[network_name], network_name) < 0.2 * compute_drift(
            first, models[other], network_name
        )


def test_the_fishers_are_those_of_equations_2_and_5_on_real_images(get_digits):
    model = make_tiny_model(device="cpu")
    model.learn(*get_digits("0", "1"))
    networks, image = model.networks, torch.from_numpy(get_digits("1", count=1)[0])[..., None]
    real = ClassBalancedBuffer([(1, image)])
    update_importance(networks.classifiers, {}, real, 1, make_tiny_config())
    x, y = real.sample(1)
    D, C = networks.discriminator, networks.classifier
    distillation = -(D(x).detach().softmax(1) * C(x).log_softmax(1)).sum()
    for network, loss in (
        (D, F.cross_entropy(D(x), y)),
        (C, F.cross_entropy(C(x), y) + distillation),
    ):
        (grad,) = torch.autograd.grad(loss, network.backbone.conv2.weight)
        torch.testing.assert_close(network.importance["backbone.conv2.weight"], grad.square())


def test_clipping_equalizes_the_largest_images_and_preserves_the_sum():
    logits = torch.stack([torch.zeros(40), torch.linspace(5, -9, 40)], 1)
    targets, indices = F.one_hot(torch.zeros(40).long(), 2).float(), torch.arange(40)
    indices[1] = 0  # one image, sampled twice
    squared_norms = (logits.softmax(1) - targets).square().sum(1)
    clipped = compute_clipping_weights(logits, targets, indices).square() * squared_norms
    torch.testing.assert_close(clipped.sum(), squared_norms.sum())
    torch.testing.assert_close(clipped[2:17], clipped[:2].sum().expand(15))
    assert clipped[17] < 0.9 * clipped[16]


def test_importance_is_the_running_mean_of_any_importance_function(get_digits):
    model = make_tiny_model(device="cpu", consolidate="classifier")
    model.learn(*get_digits("0", "1"))
    classifiers = model.networks.classifiers
    data = ClassBalancedBuffer([(0, torch.zeros(3, 28, 28, 1, dtype=torch.uint8))])
    config = make_tiny_config(consolidate="classifier")
    for task_count, value in enumerate([1.0, 2.0, 6.0], start=1):
        estimate = dict.fromkeys(["backbone.conv1.bias", "head.bias"], torch.tensor(value))
        update_importance(classifiers, {}, data, task_count, config, lambda *_, x=estimate: x)
    assert classifiers["classifier"].importance.keys() == {"backbone.conv1.bias"}
    assert (classifiers["classifier"].importance["backbone.conv1.bias"] == 3).all()
    assert classifiers["aux"].importance == {} and classifiers["aux"].training


def test_si_divides_the_loss_decrease_by_the_squared_displacement():
    network = Classifier(Backbone({"linear": torch.nn.Linear(1, 1, bias=False)}, 1))
    optimizer = ConsolidatedAdam(network.named_parameters(), lr=0.5, track_path=True)
    optimizer.consolidate({"backbone.linear.weight": torch.zeros(1, 1)})
    optimizer.minimise(3 * network.backbone.linear.weight.sum())
    actual = compute_si_importance(network, None, None, optimizer.state)["backbone.linear.weight"]
    assert actual.item() == pytest.approx(3 * 0.5 / (0.5**2 + SI_DAMPING))
