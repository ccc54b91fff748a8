"""The content of a training run's report.html."""

import json

from tests.support.html import ParsedPage


def test_report_has_every_section_and_is_self_contained(trained_run):
    page = ParsedPage(trained_run / "report.html")
    headings = "Grad-CAM", "Most confident errors", "t-SNE of the features", "Training curves", "Quantization error"
    assert {*headings, "Confusion matrix", "Boards", "nucleo-f446re"} <= page.texts
    assert f"{json.loads((trained_run / 'metrics.json').read_text())['int8_top1']:.2%}" in page.texts
    assert len(page.urls) > 10
    assert all(url.startswith("data:image/") for url in page.urls)


def test_report_has_a_latency_estimate_for_each_cortex_m_board(trained_run):
    rows = (trained_run / "report.html").read_text().partition("<h2>Boards")[2].split("<tr><td>")[1:]
    latencies = {row.partition("<")[0]: row.rpartition("<td>")[2].partition("<")[0].strip() for row in rows}
    assert float(latencies["pico"]) > float(latencies["nucleo-f446re"]) > float(latencies["nucleo-h743zi"]) > 0
    assert latencies["rpi4"] == ""
