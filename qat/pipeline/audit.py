"""The steps of `qat audit`. PyTorch is imported only after the arguments have been validated."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from firmware_gen.datasets.leakage_index import read_leakage_index
from firmware_gen.storage.files import write_json
from firmware_gen.utils.errors import InputError
from qat.data.audit import list_skipped_files, scan_dataset
from qat.models.catalog import is_custom_network
from qat.pipeline.output_paths import list_model_paths, require_distinct_outputs
from qat.runs.directory import BackboneDirectory, RunDirectory
from qat.runs.init_checkpoint import DEFAULT_BACKBONE, find_init_checkpoint


def run_audit(
    sources: Sequence[str | Path],
    *,
    label_map: str | Path | None,
    report_path: str | Path | None,
    model: str | Path | None,
    teacher: str | Path | None,
    device: str | None,
    json_path: Path | None = None,
) -> dict[str, Any]:
    """Audit the images of `sources`, and return the results. Write them to `report_path` and `json_path`, if set."""
    if not sources:
        raise InputError("The audit needs at least one dataset.")
    if model and teacher:
        raise InputError("--model and --teacher both select the features. Pass only one of them.")
    checkpoint = _find_checkpoint(model or DEFAULT_BACKBONE)
    scan_result = scan_dataset(sources, label_map)
    model_paths = [*list_model_paths(checkpoint), checkpoint.settings_file, checkpoint.float_weights]
    input_paths = [*sources, label_map, *scan_result.label_files, *model_paths]
    require_distinct_outputs({"--json": json_path, "--html": report_path}, input_paths)
    from qat.audit.analysis import analyze_images
    from qat.audit.features import NetworkFeatureExtractor, TeacherFeatureExtractor
    from qat.audit.reading import ThumbnailStore
    from qat.audit.report import write_audit_report
    from qat.devices import select_device

    torch_device = select_device(device)
    extractor = (
        TeacherFeatureExtractor(str(teacher), torch_device)
        if teacher
        else NetworkFeatureExtractor(checkpoint, torch_device)
    )
    # A backbone was trained without labels, so it cannot have memorized any.
    leakage_index = None if isinstance(checkpoint, BackboneDirectory) else read_leakage_index(checkpoint)
    with tempfile.TemporaryFile() as thumbnail_file:
        thumbnails = ThumbnailStore(thumbnail_file)
        results = analyze_images(scan_result.images, extractor, leakage_index, thumbnails if report_path else None)
        results |= {
            "skipped": list_skipped_files(scan_result),
            "features": str(teacher or model or DEFAULT_BACKBONE.name),
        }
        if json_path:
            write_json(json_path, results)
        if report_path:
            write_audit_report(Path(report_path), results, thumbnails)
    return results


def _find_checkpoint(name: str | Path) -> RunDirectory:
    checkpoint = find_init_checkpoint(name)
    # A run may be untrusted, so the module that its settings name is never imported here.
    if is_custom_network(network_name := checkpoint.settings.recipe.model):
        raise InputError(
            f"{name} uses the custom module {network_name}, and the audit does not import code. "
            "Omit --model, or use --teacher."
        )
    return checkpoint
