from firmware_gen.utils.terminal import print_status, print_table
from tests.support.datasets import NON_UTF8_NAME, requires_non_utf8_names


@requires_non_utf8_names
def test_non_utf8_names_are_printed_with_escapes(capsys):
    print_status(NON_UTF8_NAME)
    print_table(["Source"], [[NON_UTF8_NAME]])
    assert capsys.readouterr().out.split() == [r"caf\udce9", "Source", r"caf\udce9"]
