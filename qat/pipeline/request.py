"""The arguments of `qat train` or `qat pretrain`, before any defaults are applied."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from firmware_gen.datasets.sources import resolve_source
from qat.models import resolve_model_name
from qat.runs.recipe import NONE, merge_settings, read_settings


@dataclass(frozen=True)
class TrainingRequest:
    data: tuple[str | Path, ...] = ()
    # The training settings: the name of a built-in preset, or the path of a TOML file.
    recipe: str | Path | None = None
    # Recipe fields that override those of `recipe`.
    settings: dict[str, Any] = field(default_factory=dict)
    # The training run or pretrained backbone that provides the initial weights.
    init: str | Path | None = None
    board: str | Path | None = None
    output_directory: Path | None = None
    resume: bool = False
    overwrite: bool = False
    label_map: str | Path | None = None
    # Directories of unlabeled images, by option name: "unknown" (out-of-distribution images), "unlabelled" (images for
    # distillation) or "backgrounds" (images for background replacement).
    unlabeled_sources: dict[str, tuple[str | Path, ...]] = field(default_factory=dict)
    device: str | None = None
    # Whether `qat train` writes report.html. This is not stored in the run, so a resumed run may differ.
    write_report: bool = True

    @property
    def explicit_settings(self) -> dict[str, Any]:
        """The recipe fields that the user has set, either in the recipe file or as options."""
        file_settings = {name: value for name, value in self._recipe_file_settings.items() if name != "init"}
        settings = merge_settings(file_settings, self.settings)
        return settings | {"model": resolve_model_name(str(settings["model"]))} if "model" in settings else settings

    @property
    def explicit_init(self) -> str | None:
        """The value of `--init`, or else the recipe file's `init`. The value "none" means random initial weights."""
        init = self.init or self._recipe_file_settings.get("init")
        return str(init) if init else None

    @property
    def resolved_data(self) -> tuple[str, ...]:
        return tuple(map(resolve_source, self.data))

    @property
    def resolved_unlabeled_sources(self) -> dict[str, tuple[str, ...]]:
        return {role: tuple(map(resolve_source, paths)) for role, paths in self.unlabeled_sources.items() if paths}

    @property
    def resolved_board(self) -> str | None:
        """A board's name, the absolute path of a board file, "none", or None if `board` is not set.

        The string "none" removes a board that would otherwise be inherited from `init`.
        """
        if not self.board or self.board == NONE:
            return NONE if self.board else None
        return str(Path(self.board).resolve()) if Path(self.board).exists() else str(self.board)

    @cached_property
    def _recipe_file_settings(self) -> dict[str, Any]:
        return read_settings(str(self.recipe)) if self.recipe else {}
