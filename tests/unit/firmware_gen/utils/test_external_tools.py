import sysconfig

from firmware_gen.utils.external_tools import find_tool


def test_program_in_virtual_environment_is_found_when_not_on_path(tmp_path, monkeypatch):
    (tmp_path / "cmake").touch(0o755)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert find_tool("cmake") == str(tmp_path / "cmake")
