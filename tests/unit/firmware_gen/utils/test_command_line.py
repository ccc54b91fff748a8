import tomllib
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from firmware_gen.cli import app as firmware_gen_app
from firmware_gen.utils.command_line import JsonOption, LabelMapOption, create_app
from qat.cli import app as qat_app
from tests.support.paths import PROJECT_DIRECTORY


@pytest.mark.parametrize("app", [qat_app, firmware_gen_app], ids=["qat", "firmware_gen"])
def test_version_option_prints_project_version(app):
    project = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"{project['name']} {project['version']}\n")


def test_help_groups_options_by_panel_and_shows_metavariables():
    app = create_app("An example.")

    @app.command()
    def inspect_files(
        paths: Annotated[list[str], typer.Argument(metavar="PATH...")],
        label_map: LabelMapOption = None,
        json_path: JsonOption = None,
    ): ...

    usage, *sections = CliRunner().invoke(app, ["--help"]).output.split("\n\n")
    assert usage.endswith("[OPTIONS] PATH...")
    assert [section.split()[:3] for section in sections] == [
        ["Arguments:", "PATH...", "[required]"],
        ["Dataset:", "--label-map", "CSV"],
        ["Output:", "--json", "FILE"],
        ["Options:", "--help", "Show"],
    ]
