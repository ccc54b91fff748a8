"""The `qat models` command."""

from typing import Annotated

import typer

from firmware_gen.utils.command_line import MODEL_PANEL, JsonOption

HEADING_BY_KEY = {
    "size": "Input, px",
    "parameters": "Parameters",
    "macs": "MACs",
    "tflite_bytes": "int8 .tflite",
    "arena_bytes": "Minimum arena",
}


def list_models(
    class_count: Annotated[
        int,
        typer.Option(
            "--classes",
            min=2,
            max=100_000,
            metavar="N",
            help="Compute the sizes for this number of classes.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = 10,
    json_path: JsonOption = None,
) -> None:
    """List the built-in networks, with their sizes and memory use."""
    from firmware_gen.storage.files import write_json
    from firmware_gen.utils.terminal import print_table
    from qat.preflight.network_size_cache import get_network_sizes

    records = get_network_sizes(class_count)
    rows = [[record["name"], *(f"{record[key]:,}" for key in HEADING_BY_KEY)] for record in records]
    print_table(["Network", *HEADING_BY_KEY.values()], rows, numeric_columns=range(1, 1 + len(HEADING_BY_KEY)))
    if json_path:
        write_json(json_path, records)
