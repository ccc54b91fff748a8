"""The selection of the rounding mode with which each layer requantizes its accumulators."""

from itertools import product

from firmware_gen.compiler.codegen.emitter import Emitter
from firmware_gen.compiler.ir.program import RoundingMode
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.lowering.cost_model import FlashConfig
from firmware_gen.compiler.planning.plan import compile_model
from tests.support.convolution_graphs import build_all_rounding_modes_model


def test_each_layer_gets_the_cheapest_exact_rounding_mode():
    plan = compile_model(build_all_rounding_modes_model(1), INSTRUCTION_SETS["dsp"], flash=FlashConfig(2**21))
    selected = {(macro, dict(constants).get("rounding")) for macro, constants in Emitter(plan).specializations}
    assert selected >= set(product(("DSP_GEMM_UKERNEL", "DEPTHWISE_TILED_KERNEL", "WINOGRAD_KERNEL"), RoundingMode))
