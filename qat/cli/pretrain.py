"""The `qat pretrain` command."""

from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.utils.command_line import DATASET_PANEL, MODEL_PANEL, OUTPUT_PANEL
from qat.cli.options import (
    DISTILLATION_PANEL,
    SIZE_METAVAR,
    TRAINING_PANEL,
    ActivationOption,
    DeviceOption,
    GrayscaleOption,
    ModelOption,
    OverwriteOption,
    RecipeOption,
    ResizeOption,
    ResumeOption,
    SeedOption,
    WithoutOption,
    drop_unset_options,
)


def pretrain_backbone(
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="A directory or an archive of images, in any layout. Labels are not used. Repeat to merge several.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    model: ModelOption = None,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="BACKBONE",
            help="Start from the weights of this backbone, such as 'general'. Default: train from scratch.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar=SIZE_METAVAR,
            help="The input size in pixels, such as 96 or 128x96. Some epochs use smaller or larger images. Default: "
            "96.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    grayscale: GrayscaleOption = None,
    resize: ResizeOption = None,
    activation: ActivationOption = None,
    without: WithoutOption = None,
    recipe: RecipeOption = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="The number of epochs. Default: chosen from the size of the dataset.",
            rich_help_panel=TRAINING_PANEL,
        ),
    ] = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    teacher: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|DIR",
            help="The pretrained model to distill from: a Hugging Face model name or a local directory. Default: "
            "facebook/dinov2-small.",
            rich_help_panel=DISTILLATION_PANEL,
        ),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="DIR",
            help="The backbone directory to write. Default: a new directory under backbones/.",
            rich_help_panel=OUTPUT_PANEL,
        ),
    ] = None,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Pretrain a backbone on unlabeled images, for `qat train --init`.

    The network learns to predict the features of a large pretrained teacher model.
    """
    from qat import api

    settings = drop_unset_options(
        model=model,
        size=size,
        grayscale=grayscale,
        resize=resize,
        activation=activation,
        without=without,
        epochs=epochs,
        teacher=teacher,
        seed=seed,
    )
    api.pretrain(
        data or (),
        out=output_directory,
        recipe=recipe,
        init=init,
        device=device,
        resume=resume,
        overwrite=overwrite,
        **settings,
    )
