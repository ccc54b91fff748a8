"""`firmware_gen boards`: lists the supported boards, and shows whether a model fits each and how fast it runs."""

from firmware_gen.cli.options import ModelOption
from firmware_gen.utils.command_line import JsonOption

HEADINGS = "Board", "Description", "RAM, KiB", "Flash, KiB", "Fits", "Arena, KiB", "Estimated ms", "Tested"


def list_boards(model_source: ModelOption = None, json_path: JsonOption = None) -> None:
    """List the supported boards.

    For each board, show whether the model fits, its estimated latency, and how the board has been tested.
    """
    from firmware_gen.estimation.board_fit import compare_boards, estimate_min_memory
    from firmware_gen.estimation.latency import format_milliseconds
    from firmware_gen.model.model import Model
    from firmware_gen.storage.files import write_json
    from firmware_gen.storage.model_files import find_model
    from firmware_gen.utils.terminal import print_status, print_table

    model_files = find_model(model_source)
    model = Model.load(model_files.tflite)
    memory_usage = estimate_min_memory(model)
    boards = compare_boards(model, memory_usage)
    rows = [
        (
            board["name"],
            board["description"],
            *(f"{size >> 10:,}" if size else "" for size in (board["ram_bytes"], board["flash_bytes"])),
            board["fits"],
            f"{board['arena_bytes'] / 1024:,.0f}" if board["arena_bytes"] else "",
            format_milliseconds(board["estimated_ms"]) if board["estimated_ms"] else "",
            board["tested"],
        )
        for board in boards
    ]
    print_table(HEADINGS, rows, numeric_columns=(2, 3, 5, 6))
    print_status(
        f"\n{model_files.display_name} needs an arena (the RAM for its activations) of at least "
        f"{memory_usage.arena_bytes >> 10:,} KiB, and about {memory_usage.flash_bytes >> 10:,} KiB of flash. "
        "Each latency is for the arena size in its row; a smaller arena is slower. "
        "Building with --board gives exact sizes and a more accurate latency estimate.\n"
        "The camera front end is not included. To include it, build with --board and --frame-size.\n"
        "No board has been run on hardware."
    )
    if json_path:
        write_json(json_path, boards)
