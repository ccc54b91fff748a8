"""The `qat audit` command."""

from typing import Annotated

import typer

from firmware_gen.utils.command_line import MODEL_PANEL, HtmlOption, JsonOption, LabelMapOption
from qat.cli.data import DataArgument


def audit_labels(
    sources: DataArgument,
    label_map: LabelMapOption = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            help="Use the features of this run, backbone or shipped model. Default: general (the shipped backbone).",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|DIR",
            help="Use the features of this large pretrained model, which is slower and usually more accurate: a "
            "Hugging Face model name or a local directory.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="cpu|cuda|cuda:N|mps",
            help="The device that computes the features. Default: the first supported GPU, or else the CPU.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    json_path: JsonOption = None,
    report_path: HtmlOption = None,
) -> None:
    """Rank the images that are probably mislabeled, and list outliers and near-duplicates."""
    from firmware_gen.utils.terminal import print_status
    from qat.audit.report import print_audit_results
    from qat.pipeline.audit import run_audit

    results = run_audit(
        sources,
        label_map=label_map,
        report_path=report_path,
        model=model,
        teacher=teacher,
        device=device,
        json_path=json_path,
    )
    print_audit_results(results)
    if not (json_path or report_path):
        print_status("\n--html FILE shows the images, and --json FILE lists them all.")
