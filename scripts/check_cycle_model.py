"""Checks the cycle model, which estimates a Cortex-M's cycle count from an emulator's instruction trace.

The subcommand `loops` compares the cycle model with llvm-mca. `sampling` compares the estimate from a sample of kernel
calls with the estimate from a full trace. `program` prints the estimate for any ELF file, for comparison with a
measured time.
"""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import capstone
import typer

from firmware_gen.backends.native.backend import compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.estimation.cycles.cost_model import BlockExecution, CostModel
from firmware_gen.estimation.cycles.emulator import Emulator
from firmware_gen.estimation.cycles.engine_profile import EngineProfile, trace_inference
from firmware_gen.estimation.cycles.instructions import InstructionKind, decode_instructions
from firmware_gen.estimation.cycles.pipelines import PIPELINES, annotate_block
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.project.generate import generate_firmware
from firmware_gen.storage.model_files import find_model
from firmware_gen.targets.catalog import load_board

ITERATION_COUNT = 100
# A Cortex-M4 and a Cortex-M7. llvm-mca has no model of the M0 and M0+, and models the M33 as an M4.
MCA_BOARDS = "mps2-an386", "mps2-an500"

app = typer.Typer(add_completion=False)


class HotLoop(NamedTuple):
    """A frequently executed basic block, including its final branch. The counts are for one iteration."""

    kernel: str
    # The loop's fraction of all executed instructions.
    instruction_fraction: float
    instruction_count: int
    mac_count: int
    modeled_cycles: float
    mca_cycles: float


def find_hot_loops(model: str | Path, board_name: str, llvm_mca: str, loop_count: int) -> list[HotLoop]:
    """Return the `loop_count` basic blocks that execute the most instructions in one inference of `model`."""
    board = load_board(board_name)
    with tempfile.TemporaryDirectory() as output_directory:
        firmware = generate_firmware(find_model(model), board, Path(output_directory))
        plan = compile_for_board(firmware.model, board, BuildOptions())
        profile = EngineProfile(firmware.emulated_binary, plan, board.cpu, trace_everything=True)
    execution_counts: Counter[BlockExecution] = Counter()
    kernel_names = {}
    for calls, segments in profile.samples:
        trace = segments[0].measured
        for execution, count in Counter(zip(trace.blocks, trace.flash_loads, strict=True)).items():
            execution_counts[execution] += count * len(calls)
            kernel_names[execution] = calls[0].layer.kernel
    machine_code = {execution: profile.emulator.read_memory(*execution[0]) for execution in execution_counts}
    instruction_totals = Counter(
        {
            execution: execution_counts[execution] * len(decode_instructions(code))
            for execution, code in machine_code.items()
        }
    )
    loops = []
    for execution, instruction_total in instruction_totals.most_common(loop_count):
        code, ((address, _), flash_loads) = machine_code[execution], execution
        instructions = decode_instructions(code)
        iteration = annotate_block(instructions, address, flash_loads, is_target=True)
        loops.append(
            HotLoop(
                kernel=kernel_names[execution],
                instruction_fraction=instruction_total / instruction_totals.total(),
                instruction_count=len(instructions),
                mac_count=count_macs(code),
                modeled_cycles=PIPELINES[board.cpu](iteration * ITERATION_COUNT) / ITERATION_COUNT,
                mca_cycles=run_llvm_mca(code, board.cpu, llvm_mca),
            )
        )
    return loops


def count_macs(code: bytes) -> int:
    """Return the number of multiply-accumulates in `code`.

    SMLAD and SMUAD count as two each. SMMUL and its variants do not count, because they are used for requantization.
    """
    instructions = decode_instructions(code)
    mnemonics = [instruction.mnemonic for instruction in instructions if instruction.kind is InstructionKind.MULTIPLY]
    return sum(2 if re.match("smlad|smuad", name) else 0 if name.startswith("smm") else 1 for name in mnemonics)


def run_llvm_mca(code: bytes, cpu: str, llvm_mca: str) -> float:
    """Return llvm-mca's estimate of the cycles per iteration of the loop whose Thumb machine code is `code`."""
    disassembly = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB).disasm_lite(code, 0)
    lines = [
        f"{mnemonic} {re.sub('#.*', 'start', operands) if instruction.kind is InstructionKind.BRANCH else operands}"
        for instruction, (_, _, mnemonic, operands) in zip(decode_instructions(code), disassembly, strict=True)
    ]
    command = [llvm_mca, "-mtriple=thumbv7em-none-eabi", f"-mcpu={cpu}", f"-iterations={ITERATION_COUNT}"]
    process = subprocess.run(command, input="\n".join(["start:", *lines]), capture_output=True, text=True, check=True)
    return int(re.findall(r"Total Cycles: +(\d+)", process.stdout)[0]) / ITERATION_COUNT


@app.command("loops")
def check_loops(model: str = "tomato", llvm_mca: str = "llvm-mca", count: int = 4) -> None:
    """Compare the cycle model with llvm-mca on one iteration of each of the model's hottest loops."""
    print("| Core | Kernel | Share | Instructions | Cycle model | llvm-mca | Difference |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for board_name in MCA_BOARDS:
        for loop in find_hot_loops(model, board_name, llvm_mca, count):
            print(
                f"| {load_board(board_name).cpu} | `{loop.kernel}` | {loop.instruction_fraction:.0%} "
                f"| {loop.instruction_count} | {loop.modeled_cycles:.1f} | {loop.mca_cycles:.1f} "
                f"| {loop.modeled_cycles / loop.mca_cycles - 1:+.0%} |"
            )


@app.command("sampling")
def check_sampling(models: list[str], board: str = "nucleo-l4r5zi") -> None:
    """Compare each model's estimate from sampled kernel calls with the estimate from a trace of a whole inference."""
    target = load_board(board)
    timing = target.timing
    if not timing or timing.shared_cache or timing.ram_wait_states:
        raise typer.BadParameter(f"--board {board} needs a timing table with neither shared_cache nor ram_wait_states.")
    print("| Model | Sampled | Full trace | Difference |")
    print("|---|---:|---:|---:|")
    for model in models:
        with tempfile.TemporaryDirectory() as output_directory:
            firmware = generate_firmware(find_model(model), target, Path(output_directory))
            binary = firmware.binary if firmware.report.binary else firmware.emulated_binary
            input_tensor = generate_random_input(firmware.model, 0).tobytes()
            traced_cycles = trace_inference(binary, target.cpu, timing, input_tensor).cycles
        sampled_cycles = firmware.report.estimated_cycles
        assert sampled_cycles
        difference = sampled_cycles / traced_cycles - 1
        print(f"| `{Path(model).stem}` | {sampled_cycles:,} | {traced_cycles:,.0f} | {difference:+.1%} |", flush=True)


@app.command("program")
def estimate_program(binary: Path, functions: list[str], board: str = "nucleo-l4r5zi") -> None:
    """Call the FUNCTIONS of an ELF file in order, without arguments, and print the estimated cycles of each."""
    target = load_board(board)
    if not target.timing:
        raise SystemExit(f"--board {board} has no timing table.")
    emulator = Emulator(binary, target.cpu)
    for function in functions:
        trace = emulator.trace_call(emulator.symbols[function].address)
        cost = CostModel(emulator, target.cpu).estimate_cost(trace, target.timing)
        print(f"{function}: {cost.instructions:,.0f} instructions, an estimated {cost.cycles:,.0f} cycles")


if __name__ == "__main__":
    app()
