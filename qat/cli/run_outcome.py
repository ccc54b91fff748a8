"""The last lines that `qat train` and `qat quantize` print."""

from typing import TYPE_CHECKING

import typer

from firmware_gen.utils.terminal import print_status, quote_argument

if TYPE_CHECKING:
    from qat.api import Run


def report_run_outcome(run: Run) -> None:
    """Print the next commands for `run`. If it has problems, print them and exit with status 1."""
    if run.problems:
        print_status(f"FAILED. {' '.join(run.problems)}", style="bold red")
        raise typer.Exit(1)
    model_option = f"--model {quote_argument(run.folder)}"
    if run.board:
        print_status(f"Next: firmware_gen --board {quote_argument(run.board)} {model_option}")
    else:
        print_status(f"Next, to see which boards it fits: firmware_gen boards {model_option}")
        print_status(f"Then: firmware_gen --board NAME {model_option}")
