import copy

import pytest
import torch
import torch.nn.functional as F

from tmn_ref import encoders
from tmn_ref.encoders import PatchNetwork


@pytest.fixture(scope="module")
def encoder():
    encoder = PatchNetwork()
    encoder.fit_filters()
    return encoder


def pool_reference(x, windows):
    """Each window's weights, written output_directory over all positions."""
    positions = (torch.arange(x.shape[2]).double() + 0.5) * windows / x.shape[2] - 0.5
    sigmas = 2 * (positions - torch.arange(windows)[:, None])
    gaussian = torch.exp(-(sigmas**2) / 2) * (sigmas.abs() <= 4)
    weights = torch.einsum("iy,jx->ijyx", gaussian, gaussian)
    return torch.einsum("ncyx,ijyx->ncij", x, weights) / weights.sum((2, 3))


def layer_reference(inputs, filters, i):
    """From inputs (N, values, rows, columns), each position normalized by itself."""
    std = (inputs.square().mean(1, keepdim=True) + encoders.CONTRAST_EPSILONS[i]).sqrt()
    responses = torch.einsum("nvyx,fv->nfyx", inputs / std, filters.weight.flatten(1))
    threshold = encoders.THRESHOLD_FACTORS[i] * responses.abs().mean(1, keepdim=True)
    excess = (torch.cat([responses, -responses], 1) - threshold).relu()
    return pool_reference(excess, encoders.POOLED_SIZES[i]).clamp(min=1e-8)


def test_each_layer_pools_both_signs_of_its_thresholded_responses(encoder):
    encoder = copy.deepcopy(encoder).double()
    images = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0)).double()
    columns = F.unfold(images, encoders.PATCH_SIZE).unflatten(2, (32 - encoders.PATCH_SIZE + 1, -1))
    first = layer_reference(columns - columns.mean(1, keepdim=True), encoder.first, 0)
    expected = (
        encoders.TEXTURE_WEIGHT
        * encoder.textures(pool_reference(first, encoders.TEXTURE_MAP_SIZE).sqrt()),
        layer_reference(encoder.textures(first.sqrt()), encoder.second, 1).sqrt(),
        F.adaptive_avg_pool2d(images, encoders.THUMBNAIL_SIZE),
    )
    actual = encoder(images)
    assert actual.shape == (5, encoder.feature_dim)
    expected = torch.cat([part.flatten(1) for part in expected], 1)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_brightness_reaches_only_the_thumbnail_even_in_a_flat_image(encoder):
    flat = torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1, 1).expand(3, 3, 32, 32)
    rest, thumbnail = encoder(flat).tensor_split([-3 * encoders.THUMBNAIL_SIZE**2], 1)
    torch.testing.assert_close(rest, rest[:1].expand_as(rest), atol=0.02, rtol=0)
    torch.testing.assert_close(thumbnail.mean(1), flat[:, 0, 0, 0])


def test_filters_are_distinct_and_independent_of_the_global_seed(encoder):
    torch.manual_seed(123)
    again = PatchNetwork()
    again.fit_filters()
    torch.testing.assert_close(again.state_dict(), encoder.state_dict(), atol=0, rtol=0)
    for filters in encoder.first, encoder.second:
        directions = F.normalize(filters.weight.flatten(1))
        assert (directions @ directions.T).triu(1).abs().max() < 0.99
