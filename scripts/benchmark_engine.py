"""Benchmarks the native engine (the C code generated for a model), and prints the tables of docs/benchmarks.md.

The baselines are TFLM, XNNPACK and published MLPerf Tiny results. Each firmware's output is first checked to be
bit-exact with TFLM. MODELS is a directory of .tflite files, and --trash is a dataset of waste images.
docs/benchmarks.md lists what each must contain. `tomato` is the shipped tomato leaf classifier.
"""

import io
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from ai_edge_litert.interpreter import Interpreter
from check_cycle_model import find_hot_loops
from tflite_micro.python.tflite_micro import runtime

from firmware_gen.backends.native.backend import compile_for_board
from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.backends.options import BuildOptions
from firmware_gen.harness.connect import LinkOptions, connect_device
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.model.model import Model
from firmware_gen.project.firmware import BuildReport
from firmware_gen.project.generate import generate_firmware
from firmware_gen.storage.files import read_record
from firmware_gen.storage.model_files import find_model
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.external_tools import run_tool


class TflmBaseline(NamedTuple):
    """The results of TFLM with CMSIS-NN for one model."""

    m7_instructions: int
    m55_instructions: int
    arena_bytes: int


BENCHMARKS_PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
# The UtVAA-Tiny vision transformer, exported by TensorFlow's own converter.
STOCK_MODEL = "utvaa_tiny_256_stock"
# All baselines were measured separately, as docs/benchmarks.md describes.
TFLM_BASELINES = {
    "pretrainedResnet_quant": TflmBaseline(29_937_560, 4_423_400, 54_996),
    "vww_96_int8": TflmBaseline(24_027_480, 6_036_150, 100_708),
    "kws_ref_model": TflmBaseline(7_762_080, 1_697_550, 22_820),
    "person_detect": TflmBaseline(23_218_480, 5_987_300, 82_308),
    "ad01_int8": TflmBaseline(583_240, 120_300, 2_580),
}
# The instruction counts of STOCK_MODEL by board: with TFLM on Cortex-M, and with XNNPACK on the Raspberry Pi.
STOCK_BASELINE_INSTRUCTIONS = {
    "mps2-an386": 686_513_480,
    "mps2-an500": 686_513_480,
    "mps3-an547": 464_053_450,
    "rpi4": 33.8e6,
    "rpi5": 20.8e6,
}
# The same counts, excluding the instructions of TFLM's LOGISTIC operator.
STOCK_BASELINE_WITHOUT_LOGISTIC = {"mps2-an386": 284.6e6, "mps2-an500": 284.6e6, "mps3-an547": 108.6e6}
# The fastest published MLPerf Tiny results on a NUCLEO-L4R5ZI.
MLPERF_RECORD_MS = {"vww_96_int8": 88.93, "pretrainedResnet_quant": 165.13, "kws_ref_model": 43.19, "ad01_int8": 4.05}
# One board for each Arm instruction set.
EMULATED_BOARDS = ("mps2-an386", "mps3-an547", "qemu-m0", "rpi4", "rpi5")
# The RAM that a firmware needs in addition to its arena, for the stack and the serial test protocol.
STACK_AND_HARNESS_BYTES = 4608
# The margin for padding that aligns the arena.
ALIGNMENT_BYTES = 16
# The board and the limits that `print_budget_table` passes to `qat train`.
BUDGET_BOARD, BUDGET_MS, BUDGET_FLASH_BYTES = "nucleo-f446re", 60, 160 * 1024


@dataclass(frozen=True)
class Measurement:
    instruction_count: int
    report: BuildReport


@cache
def measure_firmware(model: str | Path, board_name: str, **options: Any) -> Measurement:
    """Build `model` with the BuildOptions `options`, and emulate one inference. Exit if the output is not TFLM's."""
    with tempfile.TemporaryDirectory() as output_directory:
        board = load_board(board_name)
        firmware = generate_firmware(find_model(model), board, Path(output_directory), BuildOptions(**options))
        input_tensor = generate_random_input(firmware.model, 0)
        with connect_device(firmware, options=LinkOptions(transport="semihosting")) as device:
            result = device.infer(input_tensor.tobytes())
        tflm = runtime.Interpreter.from_bytes(firmware.model.content, arena_size=2**27)
    tflm.set_input(input_tensor, 0)
    tflm.invoke()
    expected_output = b"".join(tflm.get_output(index).tobytes() for index in range(len(firmware.model.graph.outputs)))
    if result.output != expected_output:
        raise SystemExit(f"{model} on {board_name} with {options} is not bit-exact with TFLM.")
    return Measurement(result.ticks, firmware.report)


def measure_host_latency(model: Model, round_count: int = 200) -> tuple[float, float]:
    """Return the median milliseconds of the native engine and of XNNPACK, including the input and output copies."""
    engine, input_tensor = HostEngine(model), generate_random_input(model, 0)
    xnnpack = Interpreter(model_content=model.content, num_threads=1)
    xnnpack.allocate_tensors()
    input_index, output_index = xnnpack.get_input_details()[0]["index"], xnnpack.get_output_details()[0]["index"]
    native_seconds, xnnpack_seconds = [], []
    # The engines alternate, so that changes in system load affect both equally.
    for _ in range(round_count):
        native_start = time.perf_counter()
        engine.run(input_tensor)
        xnnpack_start = time.perf_counter()
        xnnpack.set_tensor(input_index, input_tensor)
        xnnpack.invoke()
        xnnpack.get_tensor(output_index)
        xnnpack_seconds.append(time.perf_counter() - xnnpack_start)
        native_seconds.append(xnnpack_start - native_start)
    return 1000 * statistics.median(native_seconds), 1000 * statistics.median(xnnpack_seconds)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*headings: str) -> None:
    print()
    print_row(*headings)
    print_row("---", *["---:"] * (len(headings) - 1))


def format_millions(count: float) -> str:
    return f"{count / 1e6:.2f} M"


def print_host_latency_row(model_path: Path) -> None:
    native_ms, xnnpack_ms = measure_host_latency(Model.load(model_path))
    isa_name = get_architecture(load_board("host")).get_instruction_set().name
    print_row(f"Latency on `host` (`{isa_name}`), one thread", f"{native_ms:.2f} ms (XNNPACK: {xnnpack_ms:.2f} ms)")


def print_tomato_table() -> None:
    print_header("`tomato`", "Result")
    for board_name in EMULATED_BOARDS:
        instruction_count = measure_firmware("tomato", board_name).instruction_count
        print_row(f"Instructions on `{board_name}`", format_millions(instruction_count))
    model_path, board = find_model("tomato").tflite, load_board("netduinoplus2")
    print_host_latency_row(model_path)
    default_report = measure_firmware("tomato", board.name).report
    # Nothing fits in 1 byte of RAM, so the model compiler returns the schedule with the smallest arena.
    min_arena_bytes = compile_for_board(Model.load(model_path), board, BuildOptions(ram=1)).arena_bytes
    min_ram_bytes = default_report.ram_bytes - default_report.arena_bytes + min_arena_bytes + ALIGNMENT_BYTES
    smallest = measure_firmware("tomato", board.name, ram=min_ram_bytes)
    print_row(f"Total RAM of the minimum-RAM build for `{board.name}`", f"{smallest.report.ram_bytes:,} bytes")
    print_row("Instructions of that build", format_millions(smallest.instruction_count))
    print_row("Flash of that build", f"{smallest.report.flash_bytes:,} bytes")
    for board_name in ("pico", "nucleo-f446re", "nucleo-h743zi"):
        estimated_ms = measure_firmware("tomato", board_name).report.estimated_ms
        print_row(f"Estimated latency on `{board_name}`", f"{estimated_ms:,.0f} ms")


def print_mlperf_table(model_directory: Path) -> None:
    print_header("Model", "M4 instructions", "Estimated cycles", "Estimated ms", "Best published, ms", "Speedup")
    speedups = []
    for name, record_ms in MLPERF_RECORD_MS.items():
        model_path = model_directory / f"{name}.tflite"
        instruction_count = measure_firmware(model_path, "mps2-an386").instruction_count
        report = measure_firmware(model_path, "nucleo-l4r5zi").report
        assert report.estimated_ms and report.estimated_cycles
        speedups.append(record_ms / report.estimated_ms)
        estimates = format_millions(report.estimated_cycles), f"{report.estimated_ms:.2f}"
        print_row(f"`{name}`", format_millions(instruction_count), *estimates, record_ms, f"{speedups[-1]:.2f}x")
    print_row("Geometric mean", "", "", "", "", f"{statistics.geometric_mean(speedups):.2f}x")


def print_stock_model_tables(model_directory: Path) -> None:
    model_path = model_directory / f"{STOCK_MODEL}.tflite"
    print_header("Board", "Baseline instructions", "Native instructions", "Ratio", "Ratio without `LOGISTIC`")
    for board_name, baseline_count in STOCK_BASELINE_INSTRUCTIONS.items():
        native_count = measure_firmware(model_path, board_name).instruction_count
        count_without_logistic = STOCK_BASELINE_WITHOUT_LOGISTIC.get(board_name)
        print_row(
            f"`{board_name}`",
            format_millions(baseline_count),
            format_millions(native_count),
            f"{baseline_count / native_count:.2f}x",
            f"{count_without_logistic / native_count:.2f}x" if count_without_logistic else "",
        )
    print_header(f"`{STOCK_MODEL}`", "Result")
    print_host_latency_row(model_path)


def print_m7_loop_table(model_directory: Path, llvm_mca: str) -> None:
    (loop,) = find_hot_loops(model_directory / "kws_ref_model.tflite", "mps2-an500", llvm_mca, loop_count=1)
    print_header("Cortex-M7 GEMM loop", "llvm-mca", "Cycle model")
    cells = (f"{16 * cycles / loop.mac_count:.1f}" for cycles in (loop.mca_cycles, loop.modeled_cycles))
    print_row("Cycles per 16 multiply-accumulates", *cells)


def print_cmsis_nn_table(model_directory: Path) -> None:
    metric_names = "M7 instructions", "M55 instructions", "M7 instructions, limited RAM", "Arena bytes, limited RAM"
    print_header("Model", *(heading for name in metric_names for heading in (name, "Ratio")))
    ratios_by_model = []
    for name, baseline in TFLM_BASELINES.items():
        model_path = model_directory / f"{name}.tflite"
        m7, m55 = (measure_firmware(model_path, board_name) for board_name in ("mps2-an500", "mps3-an547"))
        limited = measure_firmware(model_path, "mps2-an500", ram=baseline.arena_bytes // 2 + STACK_AND_HARNESS_BYTES)
        results = [
            (format_millions(m7.instruction_count), baseline.m7_instructions / m7.instruction_count),
            (format_millions(m55.instruction_count), baseline.m55_instructions / m55.instruction_count),
            (format_millions(limited.instruction_count), baseline.m7_instructions / limited.instruction_count),
            (f"{limited.report.arena_bytes:,}", baseline.arena_bytes / limited.report.arena_bytes),
        ]
        ratios_by_model.append([ratio for _, ratio in results])
        print_row(f"`{name}`", *(cell for value, ratio in results for cell in (value, f"{ratio:.2f}x")))
    mean_ratios = map(statistics.geometric_mean, zip(*ratios_by_model, strict=True))
    print_row("Geometric mean", *(cell for ratio in mean_ratios for cell in ("", f"{ratio:.2f}x")))


def print_compiler_table(model_directory: Path) -> None:
    model_path = model_directory / f"{STOCK_MODEL}.tflite"
    print_header("Board", "clang", "GCC")
    for board_name in EMULATED_BOARDS:
        clang, gcc = measure_firmware(model_path, board_name), measure_firmware(model_path, board_name, compiler="gcc")
        print_row(f"`{board_name}`", format_millions(clang.instruction_count), format_millions(gcc.instruction_count))


def print_budget_table(dataset: Path) -> None:
    with tempfile.TemporaryDirectory() as run_directory:
        limits = f"--board={BUDGET_BOARD}", f"--max-latency-ms={BUDGET_MS}", f"--max-flash={BUDGET_FLASH_BYTES}"
        run_tool([sys.executable, "-m", "qat", "train", "--data", dataset, "--out", run_directory, *limits])
        report = measure_firmware(run_directory, BUDGET_BOARD).report
        top1 = read_record(Path(run_directory) / "metrics.json")["int8_top1"]
    print_header(f"`trash` on `{BUDGET_BOARD}`", "Result")
    print_row("Estimated latency", f"{report.estimated_ms or math.inf:.1f} ms")
    print_row("Flash", f"{report.flash_bytes:,} bytes")
    print_row("Test top-1, int8", f"{top1:.1%}")


def replace_documented_table(name: str, markdown: str) -> None:
    """Replace the text between `<!-- name -->` and the next `<!-- end -->` in BENCHMARKS_PAGE with `markdown`."""
    prefix, start_marker, suffix = BENCHMARKS_PAGE.read_text().partition(f"<!-- {name} -->\n")
    BENCHMARKS_PAGE.write_text(f"{prefix}{start_marker}{markdown}\n{suffix[suffix.index('<!-- end -->') :]}")


def main(
    models: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The directory of .tflite files.")],
    trash: Annotated[Path | None, typer.Option(exists=True, help="The dataset for the budget table.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Print only this table. Can be repeated.")] = None,
    write: Annotated[bool, typer.Option(help="Also replace the tables in docs/benchmarks.md.")] = False,
    llvm_mca: Annotated[str, typer.Option(help="The llvm-mca executable.")] = "llvm-mca",
) -> None:
    table_printers: dict[str, Callable[[], None]] = {
        "tomato": print_tomato_table,
        "mlperf": partial(print_mlperf_table, models),
        "stock": partial(print_stock_model_tables, models),
        "m7-loop": partial(print_m7_loop_table, models, llvm_mca),
        "cmsis-nn": partial(print_cmsis_nn_table, models),
        "compilers": partial(print_compiler_table, models),
    }
    if trash:
        table_printers["budget"] = partial(print_budget_table, trash)
    if invalid_names := [name for name in only or () if name not in table_printers]:
        raise typer.BadParameter(
            f"--only is {invalid_names[0]!r}, expected one of {', '.join(table_printers)}. 'budget' requires --trash."
        )
    for name in only or table_printers:
        with redirect_stdout(io.StringIO()) as output:
            table_printers[name]()
        print(output.getvalue(), end="", flush=True)
        if write:
            replace_documented_table(name, output.getvalue())


if __name__ == "__main__":
    typer.run(main)
