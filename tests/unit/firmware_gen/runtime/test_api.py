"""The generated C API, called from small host programs."""

import platform
import subprocess
from functools import partial

import pytest

from firmware_gen.backends.base import add_api_headers
from firmware_gen.backends.native.backend import add_native_sources, compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.backends.tflm.backend import write_tflm_sources
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.tasks.classification.thresholds import UNREACHABLE_THRESHOLD, ClassThresholds
from firmware_gen.utils.external_tools import run_tool
from tests.support.paths import require_programs
from tests.support.random_graphs import build_random_model
from tests.support.small_models import build_small_model

# The observer is a callback that receives the output of each kernel call. This program changes the observer both
# between and during inferences. It counts a failure if an output is wrong, if the installed observer is never called,
# or if an observer is called although none was installed for that inference.
OBSERVER_PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "model.h"
static int call_count;
static void count_call(int layer, const void *written, size_t bytes) { call_count++; }
static void count_one_call(int layer, const void *written, size_t bytes) { call_count++, model_observe(NULL); }
static uint8_t input[MODEL_INPUT_BYTES];
static const void *run_model(void) { return model_begin(), model_feed_tensor(input, sizeof input), model_output(0); }
int main(void) {
    model_observer *observers[] = {NULL, count_call, NULL, count_one_call};
    uint8_t expected[MODEL_OUTPUT0_BYTES];
    int failure_count = 0;
    for (int index = 0; index < MODEL_INPUT_BYTES; index++) input[index] = (uint8_t)(index * 37);
    memcpy(expected, run_model(), sizeof expected);
    for (int iteration = 0; iteration < 12; iteration++) {
        model_observe(observers[iteration % 4]);
        call_count = 0;
        failure_count += memcmp(expected, run_model(), sizeof expected) || !call_count != !observers[iteration % 4];
    }
    printf("%d failures", failure_count);
}
"""
# Prints whether model_output returns a pointer for one valid index and four invalid ones.
OUTPUT_INDEX_PROGRAM = """
#include <limits.h>
#include <stdio.h>
#include "model.h"
int main(void) {
    const int indices[] = {0, MODEL_OUTPUTS, -1, INT_MAX, INT_MIN};
    if (model_begin()) return 1;
    for (int index = 0; index < 5; index++) putchar(model_output(indices[index]) ? 'y' : 'n');
}
"""
# Prints the predicted class's threshold, and the accepted flag.
THRESHOLD_PROGRAM = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static uint8_t pixels[MODEL_INPUT_BYTES];
    const int best_index = model_classify(pixels, NULL);
    printf("%d %d", model_threshold(best_index), model_accepted());
}
"""
# As in TFLM, `output` returns a null pointer for an index that is out of range.
FAKE_TFLM_HEADER = """
#pragma once
enum { kTfLiteOk };
struct TfLiteTensor { union { int8_t *int8; void *data; } data; };
namespace tflite {
inline const void *GetModel(const void *data) { return data; }
template <int> struct MicroMutableOpResolver {
    int AddConv2D() { return kTfLiteOk; }
    int AddFullyConnected() { return kTfLiteOk; }
    int AddLogistic() { return kTfLiteOk; }
    int AddMul() { return kTfLiteOk; }
    int AddReshape() { return kTfLiteOk; }
};
struct MicroInterpreter {
    TfLiteTensor tensor;
    template <class R> MicroInterpreter(const void *, R &, uint8_t *arena, size_t) { tensor.data.data = arena; }
    int AllocateTensors() { return kTfLiteOk; }
    int Invoke() { return kTfLiteOk; }
    size_t outputs_size() const { return 1; }
    TfLiteTensor *input(size_t) { return &tensor; }
    TfLiteTensor *output(size_t index) { return index < outputs_size() ? &tensor : nullptr; }
};
}
"""


def write_engine_sources(model, directory, isa="portable", thread_count=1):
    """Write the native and TFLM backends' sources for the host, and return the GCC flags that they need."""
    tree, board = SourceTree(directory), load_board("host").model_copy(update={"isa": isa})
    plan = compile_for_board(model, board, BuildOptions(threads=thread_count))
    add_api_headers(tree, model, "model", plan.arena_bytes)
    add_native_sources(tree, model, "model", plan)
    write_tflm_sources(tree, model, "model", arena_bytes=1024)
    return [*Toolchain(board, "gcc").get_target_flags(), "-pthread", "-Iinclude", "-Inative", "-Itflm"]


@require_programs("gcc")
@pytest.mark.skipif(platform.system() != "Linux", reason="requires Linux's address space layout")
@pytest.mark.parametrize(
    ("isa", "build_model"), [("portable", build_small_model), (None, partial(build_random_model, 201))]
)
def test_threaded_engine_has_no_data_race_when_the_observer_changes(isa, build_model, tmp_path):
    flags = write_engine_sources(build_model(), tmp_path, isa, thread_count=3)
    (tmp_path / "main.c").write_text(OBSERVER_PROGRAM)
    run_tool(["gcc", "-fsanitize=thread", *flags, "main.c", "native/model.c"], tmp_path)
    # GCC's ThreadSanitizer cannot start under the wider address space randomization (ASLR) of recent kernels.
    without_aslr = ["setarch", platform.machine(), "-R"]
    can_disable_aslr = subprocess.run([*without_aslr, "true"], capture_output=True).returncode == 0
    result = subprocess.run(
        [*(without_aslr if can_disable_aslr else []), tmp_path / "a.out"],
        env={"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    if "unexpected memory mapping" in result.stderr:
        pytest.skip("ThreadSanitizer cannot start under this kernel's address space randomization")
    assert (result.stderr, result.stdout, result.returncode) == ("", "0 failures", 0)


@pytest.fixture(params=[["native/model.c"], ["tflm/model_tflm.cc", "tflm/model_tflite.c"]], ids=["native", "tflm"])
def run_program(request, tmp_path):
    """A function that builds a C program with each engine, and returns its output."""
    tflm_include_directory = tmp_path / "tensorflow/lite/micro"
    tflm_include_directory.mkdir(parents=True)
    (tflm_include_directory / "micro_mutable_op_resolver.h").write_text(FAKE_TFLM_HEADER)
    (tflm_include_directory / "micro_interpreter.h").touch()

    def build_and_run(program, model):
        (tmp_path / "main.c").write_text(program)
        run_tool(["gcc", "main.c", "-I.", *write_engine_sources(model, tmp_path), *request.param], tmp_path)
        return subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60)

    return build_and_run


@require_programs("gcc", "g++")
def test_output_index_out_of_range_returns_null(run_program):
    assert run_program(OUTPUT_INDEX_PROGRAM, build_small_model()) == "ynnnn"


@require_programs("gcc", "g++")
@pytest.mark.parametrize(("threshold", "expected"), [(1, "1 1"), (UNREACHABLE_THRESHOLD, "10001 0")])
def test_both_engines_apply_thresholds(run_program, threshold, expected):
    model = build_small_model().replace_thresholds(ClassThresholds(0.9, (threshold,) * 4, (5,) * 4))
    assert run_program(THRESHOLD_PROGRAM, model) == expected
