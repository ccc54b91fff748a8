import torch

from qat.layers import ActivationPenalty, BatchNorm, ClassToken, Conv


def test_public_layers_keep_their_keyword_arguments():
    convolution = Conv(inputs=4, outputs=4, kernel=3, stride=2, dilation=1, padding=1, depthwise=True, bias=False)
    feature_map = BatchNorm(num_features=4)(convolution(torch.randn(2, 6, 10, 4)))
    assert feature_map.shape == (2, 3, 5, 4)
    assert ClassToken(width=4)(feature_map.flatten(1, 2)).shape == (2, 16, 4)


def test_strided_dilated_convolution_gives_the_same_output_in_train_and_eval_mode():
    layer, x = Conv(4, 4, stride=2, dilation=2, depthwise=True), torch.randn(2, 7, 10, 4)
    assert torch.allclose(layer.train()(x), layer.eval()(x), atol=1e-6)


def test_activation_penalty_keeps_values_and_adds_gradient_only_beyond_limit():
    x = torch.tensor([1.0, 10.0, -6.0], requires_grad=True)
    y = ActivationPenalty(limit=4)(x * 1)
    (0 * y).sum().backward()
    assert torch.equal(y, x)
    assert x.grad.sign().tolist() == [0, 1, -1]
