import pytest


@pytest.fixture(autouse=True)
def dataset_cache(tmp_path, monkeypatch):
    """The cache directory for extracted and downloaded datasets. It is empty at the start of each test."""
    monkeypatch.setenv("QAT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/data"
