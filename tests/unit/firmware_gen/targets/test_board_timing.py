"""Each board's `timing.mhz` equals its real core clock.

That clock is configured either by the board's SDK or by its port, which is the board-specific C code.
"""

import re

import pytest

from firmware_gen.targets.catalog import load_board

# For boards whose SDK configures the clock: the PLL input in MHz, the input divider, the multiplier and the output
# divider. docs/latency.md lists the sources.
SDK_PLL_SETTINGS = {
    "nicla-vision": (25, 5, 160, 2),
    "portenta-h7": (25, 5, 160, 2),
    "pico": (12, 1, 125, 6 * 2),
    "pico2": (12, 1, 125, 5 * 2),
}
# A Nucleo's external clock (HSE) is the output of its ST-LINK.
HSE_MHZ = 8


class PortSource:
    """Evaluates the constant expressions that a board's C port assigns to registers and variables."""

    def __init__(self, board, is_hse_ready):
        text = "".join(path.read_text() for path in board.sources if path.suffix == ".c")
        self._code = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
        self._is_hse_ready = is_hse_ready

    def evaluate(self, name):
        """Return the value of the only assignment to `name`, which may also be an enum constant."""
        code = re.sub(r"\w+\(&RCC_CR, HSERDY\) \?", "hse_ready ?", self._code)
        (expression,) = re.findall(rf"\b{name} = ([^,;}}]+)", code)
        if conditional := re.fullmatch(r"hse_ready \?(.*):(.*)", expression):
            expression = conditional[1 if self._is_hse_ready else 2]
        # The operators in these expressions have the same precedence in C and in Python.
        operands = {operand: self.evaluate(operand) for operand in re.findall(r"\b[A-Za-z_]\w*", expression)}
        return eval(expression.strip(), {"__builtins__": {}}, operands)

    def read_field(self, register, first_bit, bit_count):
        return self.evaluate(register) >> first_bit & (2**bit_count - 1)


def decode_stm32f446_pll(port):
    input_mhz = HSE_MHZ if port.read_field("RCC_PLLCFGR", 22, 1) else 16
    input_divider, multiplier = port.read_field("RCC_PLLCFGR", 0, 6), port.read_field("RCC_PLLCFGR", 6, 9)
    return input_mhz, input_divider, multiplier, 2 * (port.read_field("RCC_PLLCFGR", 16, 2) + 1)


def decode_stm32h743_pll(port):
    input_mhz = {0: 64, 2: HSE_MHZ}[port.read_field("RCC_PLLCKSELR", 0, 2)]
    input_divider, multiplier = port.read_field("RCC_PLLCKSELR", 4, 6), port.read_field("RCC_PLL1DIVR", 0, 9) + 1
    return input_mhz, input_divider, multiplier, port.read_field("RCC_PLL1DIVR", 9, 7) + 1


def decode_stm32l4r5_pll(port):
    input_mhz = {2: 16, 3: HSE_MHZ}[port.read_field("RCC_PLLCFGR", 0, 2)]
    input_divider, multiplier = port.read_field("RCC_PLLCFGR", 4, 4) + 1, port.read_field("RCC_PLLCFGR", 8, 7)
    return input_mhz, input_divider, multiplier, 2 * (port.read_field("RCC_PLLCFGR", 25, 2) + 1)


def assert_board_clock_matches(board, pll_settings):
    input_mhz, input_divider, multiplier, output_divider = pll_settings
    expected_mhz = input_mhz * multiplier / (input_divider * output_divider)
    assert board.timing.mhz == expected_mhz
    assert f"at {expected_mhz:g} MHz" in board.description


@pytest.mark.parametrize("name", SDK_PLL_SETTINGS)
def test_clock_matches_the_pll_settings_of_the_sdk(name):
    assert_board_clock_matches(load_board(name), SDK_PLL_SETTINGS[name])


# A port falls back to the internal oscillator (HSI) if the external clock does not start.
@pytest.mark.parametrize("is_hse_ready", [True, False])
@pytest.mark.parametrize(
    ("name", "decode_pll"),
    [
        ("nucleo-f446re", decode_stm32f446_pll),
        ("nucleo-h743zi", decode_stm32h743_pll),
        ("nucleo-l4r5zi", decode_stm32l4r5_pll),
    ],
)
def test_clock_matches_the_pll_registers_that_the_port_writes(name, decode_pll, is_hse_ready):
    board = load_board(name)
    assert_board_clock_matches(board, decode_pll(PortSource(board, is_hse_ready)))
