"""pytest loads firmware_gen's plugin in every project, so the plugin must not conflict with a project's own names.

The plugin's options have a prefixed form, such as --qat-model, and an unprefixed form, such as --model.
"""

import subprocess
import sys
from xml.etree import ElementTree

from tests.support.firmware import get_small_firmware

CONFLICTING_CONFTEST = """
def pytest_addoption(parser):
    for name in ("--board", "--port", "--model", "--firmware", "--flash"):
        parser.addoption(name, default="unset")
"""
VERIFYING_TESTS = """
from firmware_gen import api

def test_fails(device):
    verdict = device.verify(limit=2, limits=api.Limits(max_flash_bytes=1))
    assert verdict.passed, verdict.checks

def test_verifies_twice(device):
    device.verify(limit=3)
    api.verify(device.firmware, limit=4)

def test_does_not_verify():
    pass
"""


def run_pytest(directory, files, *arguments, status=0):
    """Write `files`, a mapping from relative path to text, run pytest on them, and return its output."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qs", *arguments], cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def test_project_options_take_precedence_over_the_unprefixed_options(tmp_path):
    test_source = (
        "def test_example(pytestconfig, device_model):\n    print(pytestconfig.option.model, device_model, 'end')\n"
    )
    files = {"conftest.py": CONFLICTING_CONFTEST, "test_example.py": test_source}
    assert "project plugin end" in run_pytest(
        tmp_path, files, "--port", "80", "--model", "project", "--qat-model", "plugin"
    )


def test_nested_conftest_options_and_the_device_fixture_of_another_plugin_take_precedence(tmp_path):
    files = {
        "other_plugin.py": "import pytest\n@pytest.fixture(name='device')\ndef gpu():\n    return 'cuda'\n",
        "deeply/nested/conftest.py": CONFLICTING_CONFTEST,
        "deeply/nested/test_example.py": (
            "def test_example(pytestconfig, device):\n    print(pytestconfig.option.port, device)\n"
        ),
    }
    assert "unset cuda" in run_pytest(tmp_path, files, "-p", "other_plugin")


def test_unprefixed_options_work_if_the_project_does_not_define_them(tmp_path):
    files = {
        "runs/mine/model.tflite": "",
        "tests/conftest.py": "def pytest_addoption(parser):\n    parser.addoption('--port')\n",
        "tests/test_example.py": (
            "def test_example(pytestconfig, device_board, device_model):\n"
            "    options = pytestconfig.option\n"
            "    print(device_board, device_model, options.qat_flash, options.qat_port, options.port)\n"
        ),
    }
    output = run_pytest(tmp_path, files, "--board", "a", "--board=b c", "--model", "runs/mine", "--flash", "--port=80")
    assert "a runs/mine True None 80" in output
    assert "b c runs/mine True None 80" in output


def test_device_fixture_is_available_unless_the_project_overrides_it(tmp_path):
    files = {
        "plugin/test_plugin.py": "def test_example(device):\n    pass\n",
        "project/conftest.py": "import pytest\n@pytest.fixture\ndef device():\n    return 'cuda'\n",
        "project/test_project.py": "def test_example(device):\n    pass\n",
    }
    setup_plan = run_pytest(tmp_path, files, "--setup-plan")
    assert "M device (fixtures used: device_board, device_model" in setup_plan
    assert "test_project.py::test_example (fixtures used: device)" in setup_plan


def test_failed_check_comes_first_and_junit_has_the_metrics(tmp_path, tmp_path_factory):
    firmware = get_small_firmware("host", tmp_path_factory)
    arguments = "--firmware", str(firmware.directory), "--junitxml=junit.xml"
    output = run_pytest(tmp_path, {"test_example.py": VERIFYING_TESTS}, *arguments, status=1)
    message = f"AssertionError: FAILED flash: The firmware, {firmware.report.flash_bytes:,} bytes, is over the limit"
    assert message in output
    assert "ok   bytes     0 of 2 outputs differ" in output
    cases = list(ElementTree.parse(tmp_path / "junit.xml").iter("testcase"))
    assert cases[0].find("failure").get("message").startswith(message)
    failed, twice, unrelated = (
        {item.get("name"): item.get("value") for item in case.iter("property")} for case in cases
    )
    assert (failed["verify.passed"], failed["verify.checks.flash"]) == ("false", "failed")
    assert failed["verify.flash_bytes"] == str(firmware.report.flash_bytes)
    assert float(failed["verify.microseconds.median"]) > 0
    assert (twice["verify.images"], twice["verify2.images"], unrelated) == ("3", "4", {})
