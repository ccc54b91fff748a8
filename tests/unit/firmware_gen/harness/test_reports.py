"""The HTML report of `firmware_gen verify`."""

import re

from firmware_gen import api
from firmware_gen.harness.reports import write_verification_page
from tests.support.firmware import get_small_firmware
from tests.support.images import write_images


def test_accuracy_sections_cover_all_images_at_any_device_input_limit(tmp_path, tmp_path_factory):
    """There are 18 images (3 classes of 6). At most `limit` are sent to the device, and Python evaluates the rest."""
    firmware, image_directory = get_small_firmware("host", tmp_path_factory), write_images(tmp_path / "images", count=6)
    accuracy_sections = []
    for limit in (2, None):
        write_verification_page(tmp_path / "page.html", firmware, api.verify(firmware, image_directory, limit=limit))
        page = (tmp_path / "page.html").read_text()
        accuracy_sections.append(page[page.index("<h2>By class") :])
        confusion_counts = re.findall(r'<td style="background[^>]*>(\d+)', page)
        assert sum(map(int, confusion_counts)) == 18
        assert "device top-1, on 18 images" in page and "On 18 images. Rows" in page
        assert f"For the {limit or 18} inputs sent" in page
    assert accuracy_sections[0] == accuracy_sections[1]
