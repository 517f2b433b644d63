import ast
import copy

import numpy as np
import pytest
from helpers import ROOT, is_state_equal, make_tiny_model

from tmn_ref import Config
from tmn_ref.config import ResolvedConfig
from tmn_ref.recipes import RECIPES


@pytest.mark.parametrize("table", RECIPES.values(), ids=map(" ".join, RECIPES))
def test_defaults_come_from_one_recipe_and_overrides_replace_them(table):
    expected = ResolvedConfig(**table)
    config = Config(recipe=expected.recipe, encoder=expected.encoder)
    assert config.resolve(expected.channels, expected.size, expected.size) == expected
    actual = copy.deepcopy(config.replace(channels=expected.channels, steps=7)).resolve(2, 50, 40)
    assert (actual.steps, actual.size, actual.lr) == (7, 32, expected.lr)
    assert expected.has_additions == (expected.recipe == "tuned")


@pytest.mark.parametrize(
    ("overrides", "shape", "encoder"),
    [
        ({}, (1, 28, 28), "pixels"),
        ({"channels": 3}, (1, 28, 28), "pixels"),
        ({}, (3, 32, 32), "patches"),
        ({}, (1, 480, 640), "patches"),
        ({}, (1, 32, 32, 640), "patches"),
        ({"recipe": "paper"}, (3, 32, 32), "pixels"),
        ({"backbone": "resnet18"}, (3, 32, 32), "pixels"),
    ],
)
def test_photographs_get_patches_unless_an_override_needs_pixels(overrides, shape, encoder):
    assert Config(**overrides).resolve(*shape).encoder == encoder


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        ({"steps": 0}, "steps must be positive, got"),
        ({"steps": 2.5}, "a Python int"),
        ({"lr": float("nan")}, "lr must be positive, got"),
        ({"smoothing": 1}, r"in \[0, 1\), got 1"),
        ({"size": 30}, "one of 28, 32, 64"),
        ({"mirror": 1}, "a Python bool"),
        ({"method": "joint", "exemplars": 2}, "exemplars=2 needs a generator"),
        ({"recipe": "paper", "encoder": "patches"}, "recipe='paper' needs encoder='pixels'"),
        ({"stepz": 3}, "no setting 'stepz'"),
    ],
)
def test_an_invalid_setting_is_named(invalid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Config(**invalid)


def test_assigning_a_setting_raises_and_names_replace():
    model = make_tiny_model()
    for config in Config(), model.config:
        with pytest.raises(AttributeError, match=r"config\.replace\(seed=2\)"):
            config.seed = 2


def test_a_replaced_config_reaches_training_but_not_the_architecture(get_digits):
    models = [make_tiny_model(device="cpu") for _ in range(2)]
    for model, seed in zip(models, (0, 1), strict=True):
        model.learn(*get_digits("0"))
        model.config = model.config.replace(seed=seed)
        model.learn(*get_digits("1"))
    assert not is_state_equal(*(model.get_state()["networks"] for model in models))
    with pytest.raises(ValueError, match="has width=4"):
        model.config = Config(width=8)


def test_numpy_scalars_become_python_values():
    config = Config(seed=np.int64(1), lr=np.float32(0.5), mirror=np.True_, recipe=np.str_("tuned"))
    assert list(map(type, config.overrides.values())) == [int, float, bool, str]
    assert config == Config(seed=1, lr=0.5, mirror=True, recipe="tuned")


def test_the_method_imports_only_lower_layers():
    outside = {
        node.module
        for path in (ROOT / "tmn_ref/method").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.level > 1 or "tmn_ref" in node.module)
    }
    assert outside == {"config", "fisher", "kernels.backend", "layers", "optim", "runtime"}
