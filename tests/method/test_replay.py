import pytest
import torch
from helpers import make_tiny_config, make_tiny_model

from tmn_ref.method.replay import (
    ClassBalancedBuffer,
    ReplaySet,
    denormalize_images,
    generate_images,
    normalize_images,
)


def test_denormalize_inverts_normalize():
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1)
    signal = normalize_images(pixels)
    assert signal.aminmax() == (-1, 1) and torch.equal(denormalize_images(signal), pixels)


def test_buffer_balances_classes_and_their_groups():
    torch.manual_seed(0)
    groups = [(0, 3, 0), (1, 500, 100), (1, 7, 200)]  # the label, the count and the gray level
    buffer = ClassBalancedBuffer(
        [(c, torch.full((n, 1, 1, 1), level, dtype=torch.uint8)) for c, n, level in groups]
    )
    images, labels = buffer.sample(20_000)
    levels = denormalize_images(images).flatten()
    assert torch.equal(labels == 0, levels == 0)
    assert (levels.unique(return_counts=True)[1] / 2e4).tolist() == pytest.approx(
        [0.5, 0.25, 0.25], abs=0.02
    )


def test_replay_set_does_not_depend_on_its_cached_images(get_digits):
    model = make_tiny_model()
    model.learn(*get_digits("0", "1"))
    generator, replay = model.networks.generator, ReplaySet()
    for count in 30, 90, 20:
        replay = replay.generate_missing_samples(generator, make_tiny_config(replay=10 * count))
        assert [label for label, _ in replay.get_groups()] == [0, 1]
        for label, images in replay.get_groups():
            assert torch.equal(images, generate_images(generator, label, count, seed=label))


def test_a_fourth_group_of_a_class_is_rejected():
    with pytest.raises(ValueError, match="at most 3 times, got 4"):
        ClassBalancedBuffer([(0, torch.zeros(2, 5))] * 4)
