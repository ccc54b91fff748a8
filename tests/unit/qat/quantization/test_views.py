import random

import pytest
import torch

from tests.support.export_checks import assert_same_function, make_random_images, quantize_network
from tests.support.operator_networks import SIZE, build_operator_network

# The prime factors of the element count of one feature map, 8 * SIZE * SIZE.
PRIME_FACTORS = (2, 2, 2, 2, 2, 5, 5)


@pytest.mark.parametrize("seed", range(12))
def test_random_reshapes_and_permutes_preserve_function(seed):
    def apply_random_layout_changes(network, x):
        generator = random.Random(seed)
        for _ in range(5):
            shape = [1] * generator.randint(1, 4)
            for factor in PRIME_FACTORS:
                shape[generator.randrange(len(shape))] *= factor
            x = x.reshape(-1, *shape).permute(0, *generator.sample(range(1, 1 + len(shape)), len(shape)))
            # Each of these operators depends on the element order, so a wrong view changes the logits.
            scaled = x * torch.linspace(1, 2, x.shape[-1])
            shifted = x + network.position_embedding.reshape(x.shape[1:])
            gated = x * x.mean(1, keepdim=True).sigmoid()
            x = generator.choice([x, scaled, shifted, gated])
        return x

    network = build_operator_network(apply_random_layout_changes)
    assert_same_function(quantize_network(network, SIZE), network, make_random_images(SIZE))
