"""On the host, the native engine (a model's generated C code) is bit-exact with TFLM, and passes ASan and UBSan."""

import re
import subprocess

import pytest

from firmware_gen.backends.options import BuildOptions
from firmware_gen.model.model import Model
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.toolchain import Toolchain
from tests.support.conformance import assert_firmware_matches_tflm, assert_host_engine_matches_tflm
from tests.support.firmware import build_firmware, edit_before_building
from tests.support.paths import SHARED_DIRECTORY, require_programs, requires_shared_data
from tests.support.random_graphs import build_deep_model, build_random_model, generate_test_inputs
from tests.support.small_models import build_small_model


def build_sanitized_firmware(model, isa, sanitizers, optimization_flag, directory, monkeypatch, **options):
    """Build `model` for the host with GCC, `-fsanitize=sanitizers`, and bounds checks on every kernel call."""
    get_target_flags, get_compile_flags = Toolchain.get_target_flags, Toolchain.get_compile_flags
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    monkeypatch.setattr(Toolchain, "get_target_flags", lambda self: [*get_target_flags(self), *flags])
    monkeypatch.setattr(Toolchain, "get_compile_flags", lambda self: [*get_compile_flags(self), optimization_flag])
    board = load_board("host").model_copy(update={"isa": isa})
    return build_firmware(model, board, directory, compiler="gcc", check_arena=True, **options)


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_graph_matches_tflm_fused_unfused_and_multithreaded(seed):
    model = build_random_model(seed) if seed < 112 else build_deep_model(seed)
    # A tile is the part of a layer's output that one kernel call computes. `fuse` interleaves the layers' tiles.
    tile_bytes = (64, 512, 16384)[seed % 3]
    options = BuildOptions(fuse=seed % 4 < 3, tiles=(tile_bytes,), threads=3 if seed % 5 == 0 else 1)
    assert_host_engine_matches_tflm(model, generate_test_inputs(model), options)


@requires_shared_data
@pytest.mark.parametrize(
    "path",
    [path for path in sorted(SHARED_DIRECTORY.glob("models/*.tflite")) if "lstm" not in path.name],
    ids=lambda path: path.stem,
)
def test_third_party_model_matches_tflm(path):
    model = Model.load(path)
    assert_host_engine_matches_tflm(model, generate_test_inputs(model, 2))


# An `isa` of None selects the host's best instruction set. -O0 compiles several times faster, and keeps the accesses
# that the optimizer would remove. UBSan's object-size check needs optimization, so each `isa` also has an -O2 case.
@require_programs("gcc")
@pytest.mark.parametrize(
    ("isa", "build_model", "seed", "optimization_flag"),
    [
        (None, build_random_model, 200, "-O0"),
        (None, build_random_model, 201, "-O0"),
        (None, build_deep_model, 204, "-O2"),
        ("portable", build_random_model, 202, "-O0"),
        ("portable", build_random_model, 203, "-O0"),
        ("portable", build_deep_model, 205, "-O2"),
    ],
)
def test_engine_matches_tflm_under_sanitizers(isa, build_model, seed, optimization_flag, tmp_path, monkeypatch):
    model = build_model(seed)
    firmware = build_sanitized_firmware(
        model, isa, "address,undefined", optimization_flag, tmp_path, monkeypatch, tiles=(256,)
    )
    assert b"__asan_init" in firmware.binary.read_bytes()
    assert_firmware_matches_tflm(firmware, generate_test_inputs(model))


@require_programs("gcc")
@pytest.mark.parametrize(
    ("injected_statement", "expected_error"),
    [
        pytest.param("(void)0", None, id="no_fault"),
        pytest.param(
            "get_arena_pointer(call->output)[call->length * layer->gemm_layer.output_channels] ^= 1",
            "Layer . wrote outside its output",
            id="write_past_output",
        ),
        pytest.param(
            "for (int index = 0; index < ARENA_BYTES; index++) (void)((const volatile int8_t *)arena)[index]",
            "use-after-poison",
            id="read_entire_arena",
        ),
    ],
)
def test_arena_checks_detect_an_access_outside_the_operands(injected_statement, expected_error, tmp_path, monkeypatch):
    def inject_statement(source):
        return source.replace("run_gemm_layer(", f"{injected_statement};\n    run_gemm_layer(")

    edit_before_building(monkeypatch, "native/kernels/pointwise.h", inject_statement)
    firmware = build_sanitized_firmware(build_small_model(), "portable", "address", "-O0", tmp_path, monkeypatch)
    pgm_image = b"P5 1 1 255\n\x80"
    result = subprocess.run(
        [firmware.binary, "-"], input=pgm_image, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert (result.returncode == 0) == (expected_error is None)
    assert re.search(expected_error or "^$", result.stderr.decode())
