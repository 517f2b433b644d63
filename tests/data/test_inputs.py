"""Every form in which PyTorch users hold images gives the same arrays."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tmn_ref.data.inputs import ImageReader, read_task

IMAGES = np.random.default_rng(0).integers(256, size=(7, 32, 32, 3), dtype=np.uint8)
LABELS = torch.tensor([0, 1, 0, 1, 1, 0, 1])
CONTAINERS = {
    "tensor": lambda x: (x, LABELS),
    "list": lambda x: (list(x), LABELS),
    "dataset": lambda x: (TensorDataset(x, LABELS), None),
    "triples": lambda x: (TensorDataset(x, LABELS, LABELS + 5), None),
    "loader": lambda x: (DataLoader(TensorDataset(x, LABELS), 3), None),
    "loader of triples": lambda x: (DataLoader(TensorDataset(x, LABELS, LABELS + 5), 4), None),
    "unbatched loader": lambda x: (DataLoader(TensorDataset(x, LABELS), None), None),
    "list of batches": lambda x: (list(DataLoader(TensorDataset(x, LABELS), 3)), None),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize("channels", [1, 3])
def test_channels_first_tensors_give_the_original_pixels(container, dtype, channels):
    expected = IMAGES[..., :channels]
    tensor = torch.tensor(expected).movedim(3, 1)
    tensor = tensor if dtype == torch.uint8 else (tensor / 255).to(dtype)
    actual = read_task(*CONTAINERS[container](tensor), ImageReader()).train
    assert list(actual) == [0, 1]
    for label, images in actual.items():
        np.testing.assert_array_equal(images, expected[label == LABELS])


def test_a_loader_can_have_grayscale_images_without_channels_and_string_labels():
    pairs = [(torch.tensor(image[..., 0]), "ab"[index % 2]) for index, image in enumerate(IMAGES)]
    actual = read_task(DataLoader(pairs, 3), None, ImageReader()).train
    np.testing.assert_array_equal(actual["b"], IMAGES[1::2, :, :, :1])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((torch.randn(3, 8, 8), 0), "normalized"),
        ((torch.rand(3, 8, 8), torch.tensor([0, 1, 0])), "all ints or all strings"),
        ((torch.rand(3, 8, 8), 0, 0, 0), "got 4 values"),
        ({"image": torch.rand(3, 8, 8)}, "got dict"),
    ],
)
def test_an_ambiguous_item_is_rejected(item, message):
    with pytest.raises(ValueError, match=message):
        read_task([item] * 5, None, ImageReader())
