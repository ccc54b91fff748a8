"""`--help` and usage errors do not modify the files that a command's output options name."""

import pytest
import typer.main
from typer.testing import CliRunner

from firmware_gen import cli as firmware_cli
from firmware_gen.utils.errors import InputError
from qat import cli as qat_cli

OUTPUT_OPTIONS = {"--json", "--junit", "--html", "--out"}


def list_output_options():
    for app in (firmware_cli.app, qat_cli.app):
        group = typer.main.get_command(app)
        for subcommand, command in [([], group), *(([name], command) for name, command in group.commands.items())]:
            for option in sorted(OUTPUT_OPTIONS & {name for parameter in command.params for name in parameter.opts}):
                yield pytest.param(app, subcommand, option, id=" ".join([*subcommand, option]))


@pytest.mark.parametrize(("app", "subcommand", "option"), list(list_output_options()))
@pytest.mark.parametrize(("arguments", "exit_status"), [(["--help"], 0), (["--no-such-option"], 2)])
def test_help_and_unknown_options_modify_no_file(app, subcommand, option, arguments, exit_status, tmp_path):
    (path := tmp_path / "result").write_text("previous result")
    result = CliRunner().invoke(app, [*subcommand, option, str(tmp_path if option == "--out" else path), *arguments])
    assert result.exit_code == exit_status
    assert path.read_text() == "previous result"


@pytest.mark.parametrize(
    "arguments",
    [
        ("--limit", "many"),
        ("--limit", "0"),
        ("--min-accuracy", "0.9"),
        ("--max-flash", "large"),
        ("--max-ram", "large"),
    ],
)
def test_invalid_option_value_of_verify_modifies_no_file(arguments, tmp_path):
    paths = {option: tmp_path / option[2:] for option in ("--json", "--junit", "--html")}
    for path in paths.values():
        path.write_text("previous result")
    options = [f"{option}={path}" for option, path in paths.items()]
    result = CliRunner().invoke(firmware_cli.app, ["verify", str(tmp_path), *options, *arguments])
    assert result.exit_code == 2 or isinstance(result.exception, InputError)
    assert [path.read_text() for path in paths.values()] == ["previous result"] * 3
