"""Describes the names that users' programs and stored files depend on.

After an intended change, rewrite the snapshot with `python -m tests.support.public_interface`.
"""

import dataclasses
import inspect
import json

import typer

from firmware_gen import api as firmware_api
from firmware_gen import cli as firmware_cli
from firmware_gen import errors
from firmware_gen.targets.board import Board
from qat import api as qat_api
from qat import cli as qat_cli
from qat.runs.recipe import Recipe
from tests.support.paths import FIXTURES_DIRECTORY

SNAPSHOT_PATH = FIXTURES_DIRECTORY / "public-interface.json"


def describe_public_interface():
    """Return a mapping from each command, API name and configuration schema to a list of strings."""
    description = {"recipe keys": _list_schema_keys(Recipe), "board keys": _list_schema_keys(Board)}
    for program, cli in (("qat", qat_cli), ("firmware_gen", firmware_cli)):
        root_command = typer.main.get_command(cli.app)
        for name, command in {"": root_command, **root_command.commands}.items():
            description[f"{program} {name}".strip()] = sorted(map(_describe_option, command.params))
    for module in (qat_api, firmware_api, errors):
        for name in module.__all__:
            description[f"{module.__name__}.{name}"] = _list_members(getattr(module, name))
    return description


def _describe_option(option):
    name = " ".join([*option.opts, *option.secondary_opts]) if option.param_type_name == "option" else "ARGUMENT"
    return name if option.default is None else f"{name}={option.default}"


def _list_members(value):
    """Return the parameters of a function, or the public fields and attributes of a class."""
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        return [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    field_names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return sorted(name for name in {*field_names, *vars(value)} if not name.startswith("_"))


def _list_schema_keys(model_class):
    schema = model_class.model_json_schema()
    definitions = [schema, *schema.get("$defs", {}).values()]
    return sorted({key for definition in definitions for key in definition.get("properties", {})})


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text(json.dumps(describe_public_interface(), indent=1, sort_keys=True) + "\n")
