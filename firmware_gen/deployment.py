"""The interface through which `qat` uses the compiler, the estimators, the integer interpreters and the boards.

`qat` imports none of those packages directly, so this module lists everything that training needs from them.
"""

from firmware_gen.backends.native.host_engine import IntegerModelRunner
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.lowering.affine_add import find_affine_coefficients
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.estimation.board_fit import MemoryUsage, compare_boards, estimate_min_memory
from firmware_gen.estimation.front_end import FrontEndEstimate, describe_front_end
from firmware_gen.estimation.latency import ESTIMATE_ERRORS, explain_missing_estimate, format_milliseconds
from firmware_gen.model.model import Model
from firmware_gen.project.dry_run import dry_run_build, dry_run_build_allowing_flash_overflow
from firmware_gen.project.firmware import BuildReport
from firmware_gen.project.source_run import read_source_run
from firmware_gen.reference.interpreter import compute_activations
from firmware_gen.targets.board import Board
from firmware_gen.targets.catalog import load_board
from firmware_gen.tflite.graph import Operator

__all__ = [
    "ESTIMATE_ERRORS",
    "Board",
    "BuildReport",
    "FrontEndEstimate",
    "IntegerModelRunner",
    "MemoryUsage",
    "compare_boards",
    "compute_activations",
    "describe_front_end",
    "dry_run_build",
    "dry_run_build_allowing_flash_overflow",
    "estimate_min_memory",
    "explain_missing_estimate",
    "format_milliseconds",
    "has_exact_affine_form",
    "load_board",
    "read_source_run",
    "require_compilable",
]


def require_compilable(model: Model) -> None:
    """Raise the compiler's error if it cannot compile `model`."""
    compile_model(model, INSTRUCTION_SETS["portable"])


def has_exact_affine_form(operator: Operator) -> bool:
    """Return whether the compiled C code can compute the ADD or SUB `operator` bit-exactly with one multiply-add."""
    return bool(find_affine_coefficients(operator))
