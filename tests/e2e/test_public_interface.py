"""Checks the command-line options, Python API, recipe keys and board keys against a snapshot."""

import json

from tests.support.public_interface import SNAPSHOT_PATH, describe_public_interface


def test_public_interface_matches_the_snapshot():
    assert describe_public_interface() == json.loads(SNAPSHOT_PATH.read_text())
