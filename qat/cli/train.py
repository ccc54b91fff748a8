"""The `qat train` command."""

from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.imaging.frame_spec import DEFAULT_FRAME_FORMAT, FRAME_FORMAT_NAMES, FrameFormatName
from firmware_gen.utils.command_line import (
    DATASET_PANEL,
    MODEL_PANEL,
    NORMALIZATION_METAVAR,
    OUTPUT_PANEL,
    LabelMapOption,
)
from qat.cli.options import (
    DISTILLATION_PANEL,
    TRAINING_PANEL,
    ActivationOption,
    DeviceOption,
    GrayscaleOption,
    ModelOption,
    OverwriteOption,
    RecipeOption,
    ResizeOption,
    ResumeOption,
    RunDirectoryOption,
    SeedOption,
    SizeOption,
    WithoutOption,
    drop_unset_options,
)
from qat.cli.run_outcome import report_run_outcome

TARGET_PANEL = "Target board"


def train_model(
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="The labeled images: a directory with one subdirectory per class, a CSV file, an archive, or the "
            "name of a public dataset. Repeat to merge several. Default: a built-in set of handwritten digits.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    label_map: LabelMapOption = None,
    unknown: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR",
            help="Images that show none of the classes. They improve the model's detection of unknown "
            "(out-of-distribution) inputs. Detection also works without these images.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    backgrounds: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR",
            help="Background images for augmentation. They replace the background of training images that have a "
            "uniform background.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    model: ModelOption = None,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The initial weights: a backbone, an earlier run, a shipped model, or 'none' to train from scratch. "
            "Default: the shipped backbone 'general', if it matches the network.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    size: SizeOption = None,
    grayscale: GrayscaleOption = None,
    resize: ResizeOption = None,
    bits: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=8,
            metavar="BITS",
            help="The bit width of the weights. Activations always have 8 bits. Default: that of the --init run, or "
            "else 8. 2 and 3 bits save no flash over 4, and 5 to 7 none over 8.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    activation: ActivationOption = None,
    without: WithoutOption = None,
    normalize: Annotated[
        str | None,
        typer.Option(
            metavar=NORMALIZATION_METAVAR,
            help="The input normalization that an imported network expects. Required for pretrained weights, unless "
            "their file specifies it.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The class names, one per line, in the order of the network's outputs. Default: from the network's "
            "metadata, or else alphabetical.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    min_precision: Annotated[
        str | None,
        typer.Option(
            metavar="FRACTION",
            help="Store a confidence threshold for each class, chosen on the val split so that the accepted "
            "predictions reach this precision, such as 0.9. Default: that of the --init run, if any. Pass 'none' for "
            "no thresholds.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    recipe: RecipeOption = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="The number of float training epochs. Default: chosen from the size of the dataset.",
            rich_help_panel=TRAINING_PANEL,
        ),
    ] = None,
    qat_epochs: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="The number of quantization-aware training epochs; 0 gives post-training quantization. Default: "
            "chosen from the size of the dataset.",
            rich_help_panel=TRAINING_PANEL,
        ),
    ] = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    teacher: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|DIR",
            help="Distill from this large pretrained model: a Hugging Face model name or a local directory.",
            rich_help_panel=DISTILLATION_PANEL,
        ),
    ] = None,
    teacher_epochs: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Fine-tune the teacher for this many epochs, and then run it on every training batch. This is slow "
            "without a GPU.",
            rich_help_panel=DISTILLATION_PANEL,
        ),
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR",
            help="Additional images for the teacher to label. Requires --teacher-epochs.",
            rich_help_panel=DISTILLATION_PANEL,
        ),
    ] = None,
    board: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="Check before training that the model will fit this board. Default: the board of the --init run, "
            "if any. Pass 'none' for no board.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    max_latency_ms: Annotated[
        str | None,
        typer.Option(
            metavar="MS",
            help="Shrink the model until its estimated latency on --board is within this limit. Default: the limit "
            "of the --init run, if any. Pass 'none' for no limit.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    max_flash: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Shrink the model until its firmware fits in this much flash, such as 160K. Default: the limit of "
            "the --init run, if any. Pass 'none' for no limit.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    max_ram: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Shrink the model until its firmware's total RAM on --board is within this limit, such as 64K. "
            "Default: the limit of the --init run, if any. Pass 'none' for no limit.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    frame_size: Annotated[
        str | None,
        typer.Option(
            metavar="WIDTHxHEIGHT",
            help="The camera's frame size, such as 320x240. The latency, flash and RAM estimates and limits then "
            "include the camera front end, which converts and resizes each frame. The frame buffer is not counted. "
            "Default: that of the --init run, if any. Pass 'none' for no camera.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    frame_format: Annotated[
        FrameFormatName | None,
        typer.Option(
            metavar="FORMAT",
            help=f"The camera's pixel format, for --frame-size: {', '.join(FRAME_FORMAT_NAMES)}. "
            f"Default: {DEFAULT_FRAME_FORMAT}.",
            rich_help_panel=TARGET_PANEL,
        ),
    ] = None,
    output_directory: RunDirectoryOption = None,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
    no_report: Annotated[
        bool,
        typer.Option(
            "--no-report",
            help="Do not write report.html. `qat eval RUN --html FILE` writes a report later.",
            rich_help_panel=OUTPUT_PANEL,
        ),
    ] = False,
) -> None:
    """Train an image classifier, and export it as int8 TFLite.

    The network is trained in float, calibrated, and fine-tuned with quantization-aware training. The run directory
    gets the model, its test metrics and an HTML report. The exit status is 1 if the trained model is unusable.
    """
    from qat import api

    settings = drop_unset_options(
        model=model,
        size=size,
        grayscale=grayscale,
        resize=resize,
        bits=bits,
        activation=activation,
        without=without,
        normalize=normalize,
        epochs=epochs,
        qat_epochs=qat_epochs,
        seed=seed,
        teacher=teacher,
        teacher_epochs=teacher_epochs,
        max_latency_ms=max_latency_ms,
        max_flash=max_flash,
        max_ram=max_ram,
        frame_size=frame_size,
        frame_format=frame_format,
        min_precision=min_precision,
    )
    run = api.train(
        data or (),
        out=output_directory,
        recipe=recipe,
        label_map=label_map,
        labels=labels,
        unknown=unknown or (),
        unlabelled=unlabelled or (),
        backgrounds=backgrounds or (),
        init=init,
        board=board,
        device=device,
        resume=resume,
        overwrite=overwrite,
        report=not no_report,
        **settings,
    )
    report_run_outcome(run)
