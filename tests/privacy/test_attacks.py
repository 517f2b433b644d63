"""Attacks on what a run stores, under default privacy settings. Each uses only the saved state."""

import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, TINY_FLAGS, InspectableTMN, write_classes
from PIL import Image

from tmn_ref import Config, train
from tmn_ref.runs.options import DataOptions
from tmn_ref.runs.run import load_data

FEATURES = {"encoder": "patches", "steps": 4, "width": 128, "replay": 512, "device": "cpu"}


def make_texture(seed=0):
    """An image unlike any digit."""
    blocks = np.random.default_rng(seed).integers(0, 2, (7, 7))
    return (255 * np.kron(blocks, np.ones((4, 4)))).astype(np.uint8)


def encode_images(model, images):
    return model.encoder.get_views(model.encode(images[..., None]))[0].double()


def get_row_space(matrix, tolerance):
    _, singular_values, basis = torch.linalg.svd(matrix.double(), full_matrices=False)
    return basis[singular_values > tolerance * singular_values[0]]


def compute_relative_residuals(vectors, basis):
    return (vectors - vectors @ basis.T @ basis).norm(dim=1) / vectors.norm(dim=1)


def compute_correlation(a, b):
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]


@pytest.fixture(scope="module")
def feature_model(get_digits):
    """One task with a class of 5 images and two of 60."""
    large_images, large_labels = get_digits("0", "1", count=60)
    images = np.concatenate([large_images, get_digits("2", count=5)[0]])
    model = InspectableTMN(Config(**FEATURES))
    model.learn(images, large_labels + ["2"] * 5)
    return model, images


def test_the_row_space_of_the_fisher_contains_no_image(feature_model):
    model, images = feature_model
    importance = model.get_state()["importance"].values()
    fisher = torch.cat([entry["backbone.hidden.weight"] for entry in importance])
    basis = get_row_space(F.normalize(fisher.double(), eps=1e-300), 1e-6)
    assert compute_relative_residuals(encode_images(model, images).square(), basis).min() > 0.3


def test_the_covariance_of_a_small_class_does_not_span_its_images(feature_model):
    model, images = feature_model
    task = model.networks.generator.tasks[0]
    covariances = (task.prior.scale_tril @ task.prior.scale_tril.mT).double()
    # Solve covariance = (scatter + shrinkage · pooled) / (count + shrinkage) for the scatter.
    counts, shrinkage = torch.tensor([60, 60, 5]), model.config.shrinkage
    totals = covariances * (counts + shrinkage)[:, None, None]
    pooled = totals.sum(0) / (counts.sum() + 3 * shrinkage)
    eigenvalues = torch.linalg.eigvalsh(totals[2] - shrinkage * pooled).flip(0)
    assert eigenvalues[4] > 0.5 * eigenvalues[3]  # the scatter of five codes has rank 4


def test_the_output_layer_of_g_does_not_span_the_images(get_digits):
    images, labels = get_digits("2", count=24)
    model = InspectableTMN(Config(**FEATURES))
    model.learn(images, labels)
    vectors = encode_images(model, images)
    basis = get_row_space(model.get_state()["generator"]["tasks"][0]["task_layers"]["output"], 1e-6)
    assert compute_relative_residuals(vectors - vectors.mean(0), basis).min() > 0.25


@pytest.mark.parametrize(("inlier_count", "outlier_count"), [(19, 1), (38, 2), (4, 1), (400, 1)])
def test_an_outlier_does_not_become_a_principal_direction(get_digits, inlier_count, outlier_count):
    inliers = get_digits("1", count=inlier_count)[0]
    outliers = np.stack([make_texture() // 255 * (255 - 9 * i) for i in range(outlier_count)])
    images = np.concatenate([inliers, outliers])
    model = InspectableTMN(Config(**FEATURES))
    model.learn(images, [0] * len(images))
    # The part of the outlier that no combination of the other images explains.
    vectors = encode_images(model, images)
    others = get_row_space(vectors[:inlier_count] - vectors[0], 1e-9)
    unique_part = vectors[-1:] - vectors[0]
    unique_part -= unique_part @ others.T @ others
    layers = model.get_state()["generator"]["tasks"][0]["task_layers"]
    basis = get_row_space(layers["output"], 1e-2)
    assert compute_relative_residuals(unique_part, basis) > 0.95
    deviation = (vectors[-1] - vectors[:inlier_count].mean(0)).abs()
    spread = vectors[:inlier_count].std(0)
    assert compute_correlation(layers["residual_std"], deviation) < compute_correlation(
        layers["residual_std"], spread
    )


def test_classifier_weights_depend_on_real_vectors_only_through_the_statistics(
    get_digits, monkeypatch
):
    images, labels = get_digits("0", "1", count=20)
    inputs, linear = [], F.linear

    def record_inputs(x, weight, bias=None):
        if x.shape[-1] > 5000:
            inputs.append(x.detach().double())
        return linear(x, weight, bias)

    model = InspectableTMN(Config(**FEATURES, closing=10.0, batch=32))
    with monkeypatch.context() as patch:
        patch.setattr(F, "linear", record_inputs)
        model.learn(images, labels)
    vectors = encode_images(model, images)
    nearest_other = torch.cdist(vectors, vectors).fill_diagonal_(torch.inf).amin(1)
    assert (torch.cdist(vectors, torch.cat(inputs)).amin(1) > 0.5 * nearest_other).all()


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_a_mislabeled_image_does_not_dominate_the_fisher(get_digits, recipe):
    images, labels = get_digits("0", "1", count=110)
    images[0] = get_digits("1", count=1, split=1)[0][0]
    model = InspectableTMN(
        Config(recipe=recipe, steps=80, batch=16, critic_steps=1, lr=1e-3, device="cpu")
    )
    model.learn(images, labels)
    network = model.networks.discriminator.eval()
    (x,) = model.encoder.get_views(model.encode(images[:1, :, :, None]))
    loss = F.cross_entropy(network(x), torch.tensor([0]))
    (gradient,) = torch.autograd.grad(loss, network.backbone.conv3.weight)
    # An upper bound on its part: the largest multiple of its squared gradient under the Fisher.
    fisher, squares = network.importance["backbone.conv3.weight"], gradient.square()
    multiple = (fisher / squares)[squares > 0].quantile(0.01)
    assert multiple * squares.sum() < 0.5 * fisher.sum()


@pytest.mark.parametrize("copy_count", [1, 120])
def test_an_outlier_is_not_visible_in_the_mean_of_a_small_class(get_digits, copy_count):
    images = np.concatenate([get_digits("1", count=4)[0], [make_texture()] * copy_count])
    model = InspectableTMN(Config(steps=100))
    model.learn(images, [0] * len(images))
    background = images[:4].max(0) == 0
    mean = model.sample(0, 200).mean(0)
    assert compute_correlation(mean[background], make_texture()[background]) < 0.3


def test_g_cannot_generate_an_outlier_of_a_large_class(get_digits):
    images = np.concatenate([get_digits("1", count=120)[0], [make_texture()]])
    model = InspectableTMN(Config(steps=160, device="cpu"))
    model.learn(images, [0] * len(images))
    generator = model.networks.generator
    G = generator.build_replay_generator(generator.tasks[0]).requires_grad_(False)
    target = torch.tensor(make_texture()) / 127.5 - 1
    z = torch.zeros(1, model.config.latent, requires_grad=True)
    optimizer = torch.optim.Adam([z], lr=0.5)
    for _ in range(150):
        optimizer.zero_grad()
        generated = G(z, torch.tensor([0]))[0, 0]
        F.mse_loss(generated, target).backward()
        optimizer.step()
    assert compute_correlation(generated.detach(), target) < 0.6


@pytest.mark.parametrize(
    "encoder", ["pixels", f"local-dir:{ROOT}/tests/fixtures/format2/timm_weights"]
)
def test_blank_images_count_as_one_distinct_image(encoder):
    images = np.stack([np.full((28, 28), level, np.uint8) for level in (0, 80, 160, 255, 0)])
    images[4] = make_texture()
    with pytest.raises(ValueError, match="0 has 2"):
        model = InspectableTMN(Config(steps=2, encoder=encoder))
        model.learn([Image.fromarray(image) for image in images], [0] * 5)


REPEATS = {  # the image ranges of the earlier sets, and that of the last
    "one added": ([(0, 5)], (0, 6)),
    "one removed": ([(0, 20)], (0, 19)),
    "one replaced": ([(0, 12)], (1, 13)),
    "doubled": ([(0, 5)], (0, 10)),
    "union of two sets": ([(0, 6), (6, 12)], (0, 13)),
}


@pytest.mark.parametrize("settings", [{"steps": 100}, FEATURES], ids=["pixels", "features"])
@pytest.mark.parametrize("case", REPEATS)
def test_a_set_that_repeats_an_earlier_one_is_rejected(get_digits, settings, case):
    images, model = get_digits("2", count=20)[0], InspectableTMN(Config(**settings))
    earlier_ranges, (start, stop) = REPEATS[case]
    for first, last in earlier_ranges:
        model.learn(images[first:last], ["a"] * (last - first))
    with pytest.raises(ValueError, match="'a' are mostly the same.*only images that it has not"):
        model.learn(images[start:stop], ["a"] * (stop - start))
    assert len(model.tasks) == len(earlier_ranges)


def test_a_repeat_is_also_rejected_for_a_large_class_and_under_another_label(get_digits):
    images, model = get_digits("2", count=1001)[0], InspectableTMN(Config(**FEATURES))
    with pytest.raises(ValueError, match="'b' are mostly the same as images of 'a'"):
        model.learn(np.concatenate([images[:9], images[:10]]), ["a"] * 9 + ["b"] * 10)
    model.learn(images[:1000], ["a"] * 1000)
    with pytest.raises(ValueError, match="'b' are mostly the same as images of 'a'"):
        model.learn(images, ["b"] * 1001)


def test_a_learned_class_that_is_split_without_one_image_is_rejected(get_digits):
    images, model = get_digits("2", count=61)[0], InspectableTMN(Config(**FEATURES))
    model.learn(images, ["whole"] * 61)
    with pytest.raises(ValueError, match="mostly the same as images of 'whole'"):
        model.learn(images[:60], list("abc") * 20)


def test_a_run_stores_no_checksum_of_a_single_image(get_digits, tmp_path):
    for split, count in ("train", 6), ("test", 1):
        images = get_digits("0", count=count, split=split == "test")[0]
        write_classes(tmp_path / "data" / split, {"a": images, "later": images[:1]})
    flags = [f"--out={tmp_path / 'run'}", "--tasks=1", "--classes-per-task=1", *TINY_FLAGS]
    train.main(["folder", f"--data={tmp_path / 'data'}", *flags])
    model = InspectableTMN.load(tmp_path / "run")
    data = load_data("folder", DataOptions(data=tmp_path / "data"), model.build_reader())
    training, test = data.train, data.test
    inputs = torch.load(tmp_path / "run/model.pt")["run"]["inputs"]
    assert zlib.crc32(test["a"].tobytes()) not in inputs["test_images"].values()
    assert zlib.crc32(training["later"].tobytes()) not in inputs["training_images"].values()
