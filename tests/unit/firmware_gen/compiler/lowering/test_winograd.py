"""The selection of Winograd convolutions within the flash and RAM budgets."""

from firmware_gen.compiler.codegen.emitter import Emitter
from firmware_gen.compiler.ir.program import RoundingMode
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.lowering.cost_model import FlashConfig
from firmware_gen.compiler.planning.plan import compile_model
from tests.support.convolution_graphs import ConvolutionGraphBuilder

DSP = INSTRUCTION_SETS["dsp"]
LARGE_FLASH = FlashConfig(budget_bytes=2**21)


def test_winograd_is_selected_by_cycles_saved_per_byte_within_flash_and_ram_budgets():
    builder = ConvolutionGraphBuilder(0, (1, 16, 16, 16))
    x = builder.input
    for stride in (1, 2, 1):
        x = builder.add_convolution(x, 64, RoundingMode.ROUND_TWICE, 3, stride)
    model = builder.build_model()

    def list_winograd_layers(**budgets):
        return [layer.name for layer in compile_model(model, DSP, **budgets).layers if layer.kernel == "winograd"]

    direct_flash_bytes = Emitter(compile_model(model, DSP, tile_sizes=(512,))).flash_bytes
    winograd_arena_bytes = compile_model(model, DSP, flash=LARGE_FLASH, tile_sizes=(512,)).arena_bytes
    assert list_winograd_layers(flash=LARGE_FLASH) == ["layer0", "layer2"]
    # Only one layer fits this budget. layer0 saves more per byte: it has four times as many pixels as layer2.
    assert list_winograd_layers(flash=FlashConfig(direct_flash_bytes + 100_000)) == ["layer0"]
    assert list_winograd_layers(flash=FlashConfig(direct_flash_bytes)) == list_winograd_layers() == []
    assert list_winograd_layers(flash=LARGE_FLASH, arena_budget_bytes=winograd_arena_bytes - 1) == ["layer0"]
    # This flash cache can hold the original weights of layer0, but not the larger Winograd-transformed ones.
    slow_flash = FlashConfig(2**21, stall_cycles_per_byte=7, cache_bytes=16384)
    assert "layer0" not in list_winograd_layers(flash=slow_flash)
