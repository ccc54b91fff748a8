import numpy as np

from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.lowering.copy_patterns import find_copy_patterns
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.tflite.graph import make_activation
from tests.support.random_graphs import RandomGraphBuilder


def test_patterns_perform_each_copy_exactly_once_with_non_negative_strides():
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = random.integers(1, 6, 4)
        transposed = np.arange(shape.prod()).reshape(shape).transpose(random.permutation(4))
        input_offsets = transposed.repeat(random.integers(1, 4), 1)[:, :, :: random.choice([1, -1, 2])].ravel()
        offsets = np.stack([np.arange(len(input_offsets)), input_offsets], 1)[random.integers(0, 3) :]
        patterns = find_copy_patterns(offsets)
        copies = [
            [
                output_offset + i * inner.output_stride + j * outer.output_stride,
                input_offset + i * inner.input_stride + j * outer.input_stride,
            ]
            for output_offset, input_offset, inner, outer in patterns
            for i, j in np.ndindex(inner.iterations, outer.iterations)
        ]
        assert sorted(copies) == offsets.tolist()
        assert all(min(*pattern.inner, *pattern.outer) >= 0 for pattern in patterns)


def test_channel_shuffle_needs_one_call_per_group():
    builder, image = RandomGraphBuilder(0, extreme=False), make_activation("image", (1, 10, 10, 48), 0.05, 0)
    grouped = builder.add_reshape(image, (100, 2, 24))
    shuffled = builder.add_reshape(builder.add_permutation(grouped, [0, 2, 1]), image.shape)
    plan = compile_model(builder.build_model(image, [shuffled]), INSTRUCTION_SETS["portable"])
    assert sum(call.layer.kernel == "copy" for call in plan.calls) == 2
