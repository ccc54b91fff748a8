"""Adds the verifications that a test ran to its report: metrics for JUnit XML, and every check if the test fails."""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from firmware_gen.harness.observers import collect_verdicts

if TYPE_CHECKING:
    from firmware_gen.harness.checks import Verdict

VERDICTS_KEY = pytest.StashKey[list["Verdict"]]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with collect_verdicts() as verdicts:
        item.stash[VERDICTS_KEY] = verdicts
        try:
            return (yield)
        finally:
            del item.stash[VERDICTS_KEY]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    for number, verdict in enumerate(item.stash.get(VERDICTS_KEY, []), start=1):
        # pytest's JUnit writer reads the properties of a test's last report, which is that of the teardown.
        if report.when == "teardown":
            prefix = "verify" if number == 1 else f"verify{number}"
            report.user_properties += [(f"{prefix}.{name}", value) for name, value in verdict.list_properties()]
        if report.failed:
            report.sections.append(
                (f"firmware_gen verify on {verdict.figures['board']}", verdict.checks.format_lines())
            )
    return report
