"""The `device` fixture. Its imports are deferred, to avoid slowing down projects that never use the fixture."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from firmware_gen.api import ConnectedDevice, Firmware

# Maps (board, model) to the firmware that this session has built for them.
FIRMWARE_CACHE_KEY = pytest.StashKey[dict[tuple[str, str], "Firmware"]]()


@pytest.fixture(scope="module")
def device(
    device_board: str,
    device_model: str | Path | None,
    pytestconfig: pytest.Config,
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[ConnectedDevice]:
    """A connection to the board or emulator that runs the model. The firmware is built once per test session."""
    from firmware_gen.api import Firmware, generate, open_device
    from firmware_gen.harness.flash import flash_firmware
    from firmware_gen.targets.usb import wait_for_port
    from firmware_gen.utils.errors import ToolError

    options, firmware_cache = pytestconfig.option, pytestconfig.stash.setdefault(FIRMWARE_CACHE_KEY, {})
    key = device_board, str(device_model)
    try:
        if key not in firmware_cache:
            if options.qat_firmware:
                firmware = Firmware(Path(options.qat_firmware))
            else:
                firmware = generate(device_board, device_model, out=tmp_path_factory.mktemp("firmware"))
            if options.qat_flash:
                flash_firmware(firmware)
                wait_for_port(firmware.board)
            firmware_cache[key] = firmware
        with open_device(firmware_cache[key], options.qat_port) as connected_device:
            yield connected_device
    except ToolError as error:
        pytest.fail(str(error), pytrace=False)
