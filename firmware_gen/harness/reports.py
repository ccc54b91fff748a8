"""Formats the result of `firmware_gen verify` (a `Verdict`) as an HTML page and as JUnit XML."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from firmware_gen.estimation.front_end import describe_front_end
from firmware_gen.estimation.latency import format_milliseconds
from firmware_gen.harness.accuracy import compute_accuracy_metrics
from firmware_gen.harness.checks import Verdict
from firmware_gen.project.firmware import Firmware
from firmware_gen.report.html import MAX_THUMBNAILS, encode_thumbnail_url, write_html_report

HISTOGRAM_BIN_COUNT = 8
INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class HistogramBin(NamedTuple):
    lower_edge: float
    upper_edge: float
    sample_count: int


def write_verification_page(path: Path, firmware: Firmware, verdict: Verdict) -> None:
    model, labels = firmware.model, firmware.model.labels or []
    # A faulty device can report a class index that does not exist.
    predictions = [
        prediction
        for prediction in verdict.predictions
        if prediction.true_class is not None and 0 <= prediction.device_class < len(labels)
    ]
    accuracy = compute_accuracy_metrics(model.task, predictions)
    errors = [prediction for prediction in predictions if prediction.device_class != prediction.true_class]
    # List first the images that the device misclassifies but the float model classifies correctly.
    errors.sort(key=lambda prediction: prediction.float_class != prediction.true_class)
    error_images = [
        {
            "url": encode_thumbnail_url(model.load_image(Path(prediction.name), use_cache=True)),
            "name": Path(prediction.name).name,
            "label": labels[prediction.true_class],
            "prediction": labels[prediction.device_class],
        }
        for prediction in errors[:MAX_THUMBNAILS]
        if prediction.true_class is not None
    ]
    # `verdict.figures` holds the metrics, and `verdict.outcomes` holds the result of each sample.
    is_timed = "instructions" in verdict.figures or "microseconds" in verdict.figures
    write_html_report(
        path,
        Path(__file__).with_name("verification.html.j2"),
        title=f"Verification on {firmware.board.name}",
        verdict=verdict,
        metrics=verdict.figures,
        report=firmware.report,
        front_end_note=firmware.report.front_end and describe_front_end(firmware.report.front_end),
        estimated_ms=firmware.report.estimated_ms and format_milliseconds(firmware.report.estimated_ms),
        histogram=_compute_histogram([result.time for result in verdict.outcomes] if is_timed else []),
        class_metrics=accuracy and accuracy.device.per_class.to_json(),
        error_images=error_images,
        error_count=len(errors),
        run_failure=firmware.source_run.format_failure(),
    )


def format_junit_report(verdict: Verdict) -> bytes:
    """Return JUnit XML with one test case per check. An inconclusive check is reported as skipped."""
    suite_name = _sanitize_xml_text(f"firmware_gen.{verdict.figures['board']}")
    results = [check.passed for check in verdict.checks]
    counts = {"tests": len(results), "failures": results.count(False), "errors": 0, "skipped": results.count(None)}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in counts.items()}, name=suite_name
    )
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in verdict.list_properties():
        ElementTree.SubElement(properties, "property", name=name, value=_sanitize_xml_text(value))
    for check in verdict.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=suite_name, name=check.name)
        detail = _sanitize_xml_text(check.detail)
        if not check.passed:
            ElementTree.SubElement(case, "skipped" if check.passed is None else "failure", message=detail)
        ElementTree.SubElement(case, "system-out").text = detail
    ElementTree.SubElement(suite, "system-out").text = _sanitize_xml_text(verdict.figures["device"])
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def format_junit_error(message: str) -> bytes:
    """Return JUnit XML for a run that ended with the error `message` before any check was evaluated."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="firmware_gen", tests="1", failures="0", errors="1")
    case = ElementTree.SubElement(suite, "testcase", classname="firmware_gen", name="verify")
    ElementTree.SubElement(case, "error", message=_sanitize_xml_text(message))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _compute_histogram(values: list[float]) -> list[HistogramBin]:
    if len(set(values)) < 2:
        return [HistogramBin(value, value, len(values)) for value in set(values)]
    counts, edges = np.histogram(values, HISTOGRAM_BIN_COUNT)
    return list(map(HistogramBin, edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True))


def _sanitize_xml_text(text: str) -> str:
    return INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
