import pytest
import torch
from helpers import make_tiny_config, make_tiny_model

from tmn_ref.method.generator import (
    MAX_ACTIVE_WIDTH_RATIO,
    MAX_MASK_SCALE,
    GrowingGenerator,
    StandardNormal,
    build_dcgan_architecture,
    compute_mask_scales,
    generator_loss,
)
from tmn_ref.method.replay import generate_images


def make_generator(width):
    architecture = build_dcgan_architecture(make_tiny_config(generator_width=width))
    return GrowingGenerator(architecture, torch.device("cpu"))


def test_g_computes_with_weights_times_masks():
    torch.manual_seed(0)
    generator = make_generator(width=2)
    generator.grow()
    G = (
        generator.create_task_generator(torch.arange(2), StandardNormal(4))
        .eval()
        .requires_grad_(False)
    )
    assert not any(e.any() for e in G.mask_embeddings)  # every mask starts at 0.5
    z, labels = torch.randn(3, 4), torch.tensor([0, 1, 0])
    G.mask_scale.fill_(3)
    for embedding in G.mask_embeddings:
        embedding.normal_()
    masked = G(z, labels)
    for weight, embedding in zip(G.weights, G.mask_embeddings, strict=True):
        weight *= torch.sigmoid(3 * embedding)
        embedding.fill_(torch.inf)
    torch.testing.assert_close(masked, G(z, labels), rtol=1e-4, atol=1e-9)
    assert masked.shape == (3, 1, 28, 28) and not torch.equal(masked, G(z, 1 - labels))


def test_z_is_standard_normal():
    z = StandardNormal(2).sample(torch.zeros(20_000), torch.Generator().manual_seed(0))
    torch.testing.assert_close(z.T @ z / len(z), torch.eye(2), rtol=0, atol=0.03)


def test_mask_scale_rises_over_the_first_half():
    assert compute_mask_scales(4).tolist() == pytest.approx([1, 20, 400, 400])


def test_generator_loss_is_equation_8():
    logits = torch.tensor([[0.25, 0.75]]).log()
    loss = generator_loss(torch.tensor([2.0]), logits, torch.tensor([0]), 0.5)
    torch.testing.assert_close(loss, -2 - 0.5 * logits[0, 0])


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_frozen_weights_never_change(get_digits, recipe):
    model = make_tiny_model(recipe=recipe)
    for name in "01":
        model.learn(*get_digits(name))
    before = model.networks.generator
    model.learn(*get_digits("2"))
    layers = zip(
        before.weights, model.networks.generator.weights, before.get_frozen_masks(), strict=True
    )
    for old, new, frozen in layers:
        assert 0 < frozen.float().mean() < 1
        assert torch.equal(new[: old.shape[0], : old.shape[1]] == old, frozen)


def test_sparsity_freezes_fewer_weights(get_digits):
    frozen = []
    for sparsity in 0.0, 100.0:
        model = make_tiny_model(recipe="paper", sparsity=sparsity)
        model.learn(*get_digits("0"))
        frozen.append(sum(mask.sum() for mask in model.networks.generator.get_frozen_masks()))
    assert frozen[1] < 0.7 * frozen[0]


@torch.no_grad()
def test_growth_restores_the_initial_free_capacity_within_a_bounded_width():
    torch.manual_seed(0)
    generator = make_generator(width=8)
    for task in range(17):
        frozen = generator.grow()
        if task == 0:
            capacity = [mask.numel() for mask in frozen]
        assert all((~mask).sum() >= n for mask, n in zip(frozen, capacity, strict=True))
        G = generator.create_task_generator(torch.tensor([len(generator.tasks)]), StandardNormal(4))
        for weight, embedding, mask in zip(G.weights, G.mask_embeddings, frozen, strict=True):
            embedding.normal_()
            weight += ~mask
        generator.finalize_task(G, torch.tensor([1]))
        if task == 0:
            first = generate_images(generator, 0, 4, seed=0)
    start, end = generator.tasks[-1].channel_ranges[1]
    assert (
        start > 0
        and end - start == MAX_ACTIVE_WIDTH_RATIO * generator.architecture.initial_widths[1]
    )
    assert torch.equal(generate_images(generator, 0, 4, seed=0), first)


@torch.no_grad()
def test_a_finalized_task_generates_what_it_did_in_training():
    torch.manual_seed(0)
    generator = make_generator(width=4)
    generator.grow()
    G = generator.create_task_generator(torch.tensor([len(generator.tasks)]), StandardNormal(4))
    G.mask_scale.fill_(MAX_MASK_SCALE)
    for weight, embedding in zip(G.weights, G.mask_embeddings, strict=True):
        weight.normal_()
        embedding.normal_().sign_()
    z, labels = torch.randn(500, 4), torch.zeros(500, dtype=torch.long)
    trained = G(z, labels)[:20]
    generator.finalize_task(G, torch.tensor([1]))
    loaded = generator.build_replay_generator(generator.tasks[0])
    one_by_one = torch.cat([loaded(z[[i]], labels[:1]) for i in range(20)])
    assert (one_by_one - trained).norm() < 0.1 * trained.norm()


@pytest.mark.parametrize("labels", [[1, 0], [0, 0], [0, 2]])
def test_unsorted_repeated_or_skipping_task_labels_are_rejected(labels):
    generator = make_generator(width=2)
    generator.grow()
    with pytest.raises(ValueError, match="distinct and ascending"):
        generator.create_task_generator(torch.tensor(labels), StandardNormal(4))
