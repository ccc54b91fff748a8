"""Image input for third-party models: normalization, input type and channel layout.

`build_echo_tflite(low, high)` returns a model that quantizes its input to the range [low, high] and outputs it.
"""

import ctypes

import flatbuffers
import numpy as np
import pytest

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.model.model import Model
from firmware_gen.utils.errors import InputError
from tests.support.echo_model import IMAGENET_NORMALIZED_PIXELS, TEST_PIXELS, build_echo_tflite
from tests.support.oracle import run_tflm_reference
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data

# The value of ProcessUnitOptions in the TFLite metadata schema.
NORMALIZATION_OPTIONS = 1
NCHW_SHAPE = (1, 3, 9, 13)


def build_normalization_metadata(mean, std):
    """Return TFLite metadata with NormalizationOptions for the first input."""
    builder = flatbuffers.Builder()

    def add_table(offset_by_slot, union_type=0):
        builder.StartObject(8)
        builder.PrependUint8Slot(0, union_type, 0)
        for slot, offset in offset_by_slot.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def add_vector(element_offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(element_offset)
        return builder.EndVector()

    options = add_table({0: builder.CreateNumpyVector(np.float32(mean)), 1: builder.CreateNumpyVector(np.float32(std))})
    process_unit = add_table({1: options}, NORMALIZATION_OPTIONS)
    tensor_metadata = add_table({4: add_vector(process_unit)})
    subgraph_metadata = add_table({2: add_vector(tensor_metadata)})
    builder.Finish(add_table({3: add_vector(subgraph_metadata)}), b"M001")
    return {"TFLITE_METADATA": bytes(builder.Output())}


IMAGENET_METADATA = build_normalization_metadata([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])


@pytest.mark.parametrize(
    ("content", "normalize", "expected"),
    [
        (build_echo_tflite(0, 1), None, TEST_PIXELS / 255),
        (build_echo_tflite(0, 0.98), None, (TEST_PIXELS / 255).clip(0, 0.98)),
        (build_echo_tflite(-1, 1), None, TEST_PIXELS / 127.5 - 1),
        (build_echo_tflite(0, 255), None, TEST_PIXELS),
        (build_echo_tflite(0, 0.6), "0:1", (TEST_PIXELS / 255).clip(0, 0.6)),
        (build_echo_tflite(-2.12, 2.65), "imagenet", IMAGENET_NORMALIZED_PIXELS),
        (build_echo_tflite(-2.12, 2.65), "0.485,0.456,0.406,0.229,0.224,0.225", IMAGENET_NORMALIZED_PIXELS),
        (build_echo_tflite(-2.12, 2.65, metadata=IMAGENET_METADATA), None, IMAGENET_NORMALIZED_PIXELS),
        (build_echo_tflite(-2, 2.5), "120,64", (TEST_PIXELS - 120.0) / 64),
        (build_echo_tflite(-1, 1, dtype=np.float32), None, TEST_PIXELS / 127.5 - 1),
        (build_echo_tflite(0, 1, NCHW_SHAPE), None, TEST_PIXELS.transpose(2, 0, 1) / 255),
        (
            build_echo_tflite(-2.12, 2.65, NCHW_SHAPE, np.float32),
            "imagenet",
            IMAGENET_NORMALIZED_PIXELS.transpose(2, 0, 1),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_python_and_c_apply_the_expected_normalization(content, normalize, expected):
    model = Model(content, normalize=normalize)
    (reference_output,) = run_tflm_reference(model, [model.encode_pixels(TEST_PIXELS)])
    tensor = model.graph.outputs[0]
    real_values = (np.frombuffer(reference_output, np.int8).astype(float) - tensor.zero_point) * tensor.scale
    assert np.abs(real_values - expected.ravel()).max() <= 0.52 * tensor.scale

    library, pixels = HostEngine(model)._library, TEST_PIXELS.tobytes()
    for chunk_size in (1, 50, len(pixels)):
        assert library.model_begin() == 0
        chunks = [pixels[start : start + chunk_size] for start in range(0, len(pixels), chunk_size)]
        # The last chunk completes the image, and one more byte is an error.
        statuses = [library.model_feed_pixels(chunk, ctypes.c_size_t(len(chunk))) for chunk in [*chunks, b"x"]]
        assert statuses == [0] * (len(chunks) - 1) + [1, -1]
        assert ctypes.string_at(library.model_output(0), len(reference_output)) == reference_output


@pytest.mark.parametrize(
    ("normalize", "message"),
    [
        ("0-1", "takes 0:1"),
        ("0,1", "is ambiguous"),
        ("9,-3", "above 0"),
        ("nan,5", "needs one finite mean"),
        ("0:255", "only 2 quantization levels"),
    ],
)
def test_invalid_normalize_value_is_rejected(normalize, message):
    with pytest.raises(InputError, match=message):
        Model(build_echo_tflite(0, 0.6), normalize=normalize)


@requires_shared_data
@pytest.mark.parametrize(
    ("name", "takes_pixels"),
    [
        ("converted/input_imagenet_normalised", False),
        ("converted/input_dim_calibration", False),
        ("kws_ref_model", False),
        ("converted/input_float", True),
        ("converted/input_nchw", True),
        ("mcunet_vww_float_io", True),
        ("person_detect", True),
        ("pretrainedResnet_quant", True),
    ],
)
def test_third_party_models_take_images_only_if_their_normalization_is_inferable(name, takes_pixels):
    assert Model.load(SHARED_DIRECTORY / f"models/{name}.tflite").takes_pixels == takes_pixels


def test_resize_option_sets_the_mode_of_a_third_party_model():
    content = build_echo_tflite(0, 1)
    assert Model(content).pixel_input.spec.resize_mode == "stretch"
    assert Model(content, resize="crop").pixel_input.spec.resize_mode == "crop"
    with pytest.raises(InputError, match=r"--resize takes stretch\|crop\|letterbox, not 'pad'"):
        Model(content, resize="pad")
