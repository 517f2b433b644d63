import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from PIL import Image

from tmn_ref import TMN, Config
from tmn_ref.model import Model

ROOT = Path(__file__).parent.parent
SIZES = st.sampled_from([0, 1, 15, 16, 1023, 1024, 1025, 2063]) | st.integers(0, 3000)
TINY_SETTINGS = {
    "steps": 4,
    "width": 4,
    "generator_width": 8,
    "latent": 4,
    "batch": 24,
    "fisher_samples": 16,
}
TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_SETTINGS.items()]


class InspectableTMN(TMN):
    """A `TMN` that also exposes the members of its internal `Model`."""

    def __getattr__(self, name):
        return getattr(vars(self).get("_model"), name)

    @classmethod
    def from_state(cls, state, **changes):
        instance = cls()
        instance._model = Model.from_state(state, **changes)
        return instance


def make_tiny_model(**settings):
    return InspectableTMN(Config(**TINY_SETTINGS | settings))


def make_tiny_config(**settings):
    return Config(**TINY_SETTINGS | settings).resolve(1, 28, 28)


def compute_accuracy(model, get_digits, names):
    images, expected_labels = get_digits(*names, split=1)
    return (model.predict(images) == expected_labels).mean()


def copy_with_guards(tensor, offset=0):
    """A copy between guard values. The interpreter would not notice a store out of bounds."""
    buffer = torch.ones(tensor.numel() + 2048 + offset, dtype=tensor.dtype, device=tensor.device)
    return buffer[1024 + offset : -1024].view(tensor.shape).copy_(tensor)


def are_guards_intact(tensor):
    return bool((tensor._base[:1024] == 1).all() and (tensor._base[-1024:] == 1).all())


def build_environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | extra


def run_python(*args, **extra):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=build_environment(**extra), capture_output=True, text=True)


def is_state_equal(a, b):
    """Equal bit for bit, through dicts and lists."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_state_equal(a[k], b[k]) for k in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_state_equal, a, b, strict=True))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def assert_state_equal(actual, expected):
    assert is_state_equal(actual, expected)


class FunctionModule(torch.nn.Module):
    """A module from a function of the input and some layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def make_stripes(name, count, seed=0):
    """Color images of noisy stripes. A class is their direction, "-", "|" or "/"."""
    rng = np.random.default_rng([seed, ord(name)])
    y, x = np.mgrid[:40, :48]
    coordinate = {"-": y, "|": x, "/": x + y}[name][None, :, :, None]
    waves = np.sin(
        coordinate * rng.uniform(0.6, 1, (count, 1, 1, 1)) + rng.uniform(0, 6, (count, 1, 1, 1))
    )
    tinted = 128 + waves * rng.uniform(40, 90, (count, 1, 1, 3))
    return (tinted + rng.normal(0, 9, tinted.shape)).astype(np.uint8)


def write_classes(root, classes):
    for name, images in classes.items():
        (root / name).mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray(image.squeeze()).save(root / name / f"{i}.png")
    return root
