"""A pytest plugin for hardware-in-the-loop tests: its command-line options, and the board and model fixtures."""

from pathlib import Path
from typing import Any

import pytest

from firmware_gen.pytest_plugin import device, reporting

# pytest loads this plugin in every project that has the package installed. To avoid conflicts, the options are
# registered with this prefix (--qat-board). An unprefixed form (--board) works too, unless another plugin or a
# conftest.py defines it.
OPTION_PREFIX = "--qat-"
OPTIONS: dict[str, dict[str, Any]] = {
    "board": {
        "action": "append",
        "metavar": "NAME",
        "help": "A board's name or TOML file. Repeat it to test several boards. Default: host.",
    },
    "port": {"metavar": "PORT", "help": "The board's serial port or pyserial URL, or 'auto'. Default: an emulator."},
    "model": {"metavar": "PATH", "help": "A run directory, a .tflite file or 'tomato'. Default: the newest run."},
    "firmware": {"metavar": "DIR", "help": "Use this firmware directory instead of generating one."},
    "flash": {"action": "store_true", "help": "Flash the board before the first test."},
}


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("firmware_gen", "firmware_gen (omit 'qat-' unless another plugin defines that option)")
    for name, settings in OPTIONS.items():
        group.addoption(OPTION_PREFIX + name, **settings)
    pluginmanager.register(reporting)
    # The `device` fixture is registered only if it would not override another plugin's fixture of that name.
    if not any(map(_has_device_fixture, pluginmanager.get_plugins())):
        pluginmanager.register(device)


def _has_device_fixture(plugin: object) -> bool:
    members = getattr(plugin, "__dict__", {})
    fixtures = {name: member for name, member in members.items() if type(member) is type(device_board)}
    return any(getattr(fixture, "name", name) == "device" for name, fixture in fixtures.items())


@pytest.hookimpl(trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Add OPTION_PREFIX to this plugin's options in `args`. This hook runs last, after conftest.py adds its options."""
    prefixed_arguments = _add_option_prefixes(parser, args)
    if prefixed_arguments != args:
        # pytest has mistaken `runs/mine` in `--model runs/mine` for a test path, and has searched for conftest.py only
        # in that path. Repeat the search with the real test paths.
        early_config.known_args_namespace.file_or_dir = parser.parse_known_args(prefixed_arguments).file_or_dir
        early_config.pytest_load_initial_conftests(early_config)
        args[:] = _add_option_prefixes(parser, args)


def _add_option_prefixes(parser: pytest.Parser, arguments: list[str]) -> list[str]:
    """Return `arguments` with OPTION_PREFIX added to each name from OPTIONS that `parser` does not define."""
    candidates = {
        argument for argument in arguments if argument.startswith("--") and argument[2:].partition("=")[0] in OPTIONS
    }
    if not candidates:
        return arguments
    namespace, unknown_arguments = parser.parse_known_and_unknown_args(arguments)
    # argparse treats an unknown `--model=my run` as a positional argument, because it contains a space.
    undefined = candidates & {*unknown_arguments, *namespace.file_or_dir}
    return [OPTION_PREFIX + argument[2:] if argument in undefined else argument for argument in arguments]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    options = metafunc.config.option
    if "device_board" not in metafunc.fixturenames or not options.qat_board:
        return
    if options.qat_firmware or (options.qat_port and len(options.qat_board) > 1):
        raise pytest.UsageError(
            "--port allows only one --board. --firmware allows none, because the firmware directory names its board."
        )
    metafunc.parametrize("device_board", options.qat_board, scope="module")


@pytest.fixture(scope="module")
def device_board() -> str:
    """The board to use if --board is not given. Override this fixture to change the default."""
    return "host"


@pytest.fixture(scope="module")
def device_model(pytestconfig: pytest.Config) -> str | Path | None:
    """The value of --model. Override this fixture to select the model in code."""
    model: str | None = pytestconfig.option.qat_model
    return model
