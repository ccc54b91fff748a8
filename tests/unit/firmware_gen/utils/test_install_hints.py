import shlex
import sys

from firmware_gen.utils import install_hints
from firmware_gen.utils.install_hints import format_pip_command, get_install_hint


def test_pip_hint_targets_running_interpreter(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(install_hints, "find_spec", lambda name: object())
    assert shlex.split(get_install_hint("cmake"))[1:] == [sys.executable, "-m", "pip", "install", "cmake"]
    monkeypatch.setattr(install_hints, "find_spec", lambda name: None)
    assert format_pip_command("timm") == "uv pip install --python '/my env/python' timm"
