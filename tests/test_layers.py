import pytest
import torch
import torch.nn.functional as F

from tmn_ref.layers import ConvLeakyReLU, upsample_with_conv_transpose


@pytest.mark.parametrize(("channels", "height", "width"), [(1, 8, 8), (5, 6, 4), (3, 7, 6)])
def test_conv_leaky_relu_matches_first_and_second_derivatives(channels, height, width):
    torch.manual_seed(0)
    layer = ConvLeakyReLU(channels, 4).double()
    x = torch.randn(2, channels, height, width, dtype=torch.float64, requires_grad=True)

    def run_reference(x):
        return F.leaky_relu(F.conv2d(x, layer.weight, layer.bias, stride=2, padding=1), 0.2)

    def compute_derivatives(function):
        y = function(x)
        (gradient,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(gradient.square().sum() + y.sum(), [x, *layer.parameters()])
        return y, gradient, second, function(x.detach())

    torch.testing.assert_close(compute_derivatives(layer), compute_derivatives(run_reference))


def test_conv_transpose_from_one_pixel_matches_torch():
    x, weight = torch.arange(6.0).view(2, 3, 1, 1), torch.arange(240.0).view(3, 5, 4, 4)
    torch.testing.assert_close(
        upsample_with_conv_transpose(x, weight), F.conv_transpose2d(x, weight)
    )
