"""Downloads of public datasets, from a local HTTP server and a local Git repository."""

import hashlib
import json
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from firmware_gen.datasets.downloads import PUBLIC_DATASETS
from firmware_gen.utils.errors import InputError
from tests.support.datasets import build_cifar_members, list_images, write_files, write_tar
from tests.support.images import write_images
from tests.support.paths import require_programs


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of an HTTP server for the files in `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def download_images(monkeypatch, name, **overrides):
    """Return the images of the public dataset `name`, with the fields of its description replaced by `overrides`."""
    monkeypatch.setitem(PUBLIC_DATASETS, name, replace(PUBLIC_DATASETS[name], **overrides))
    return list_images(name)


def test_archive_is_verified_and_cached(server_url, tmp_path, dataset_cache, monkeypatch):
    archive = write_tar(tmp_path / "cifar.tgz", build_cifar_members("10-python"))
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    valid_url, missing_url = f"{server_url}/cifar.tgz", f"{server_url}/missing.tgz"
    with pytest.raises(InputError, match=r"cannot be downloaded.*404"):
        download_images(monkeypatch, "cifar10", url=missing_url, sha256=sha256)
    with pytest.raises(InputError, match="wrong SHA-256"):
        download_images(monkeypatch, "cifar10", url=valid_url, sha256="0" * 64)
    assert list(dataset_cache.iterdir()) == []
    images = download_images(monkeypatch, "cifar10", url=valid_url, sha256=sha256)
    assert (len(images), images[0].source) == (8, "cifar10")
    assert download_images(monkeypatch, "cifar10", url=missing_url, sha256=sha256) == images


@require_programs("git")
def test_repository_classes_are_filtered_renamed_and_grouped_by_leaf(tmp_path, monkeypatch):
    """PlantVillage has several images of one physical leaf. Its leaf-map.json gives each file's leaf, such as 7.0."""
    origin = tmp_path / "origin"
    write_images(origin / "raw/color", ("Apple___healthy", "Tomato___Spider_mites Two-spotted_spider_mite"), count=1)
    names = "1a___GH_HL Leaf 1.JPG", "2b___GH_HL Leaf 2 copy.jpg", "3c___Unknown.JPG"
    write_files(origin / "raw/color/Tomato___healthy", dict.fromkeys(names))
    leaf_map = {
        "gh_hl leaf 1": ["Apple___healthy:::1.0", "Tomato___healthy:::7.0"],
        "gh_hl leaf 2": ["Tomato___healthy:::7.0"],
    }
    (origin / "leaf-map.json").write_text(json.dumps(leaf_map))
    commit = subprocess.check_output(
        "git init -q && git config uploadpack.allowFilter true && git add . && "
        "git -c user.name=test -c user.email=test@example.com commit -qm data && git rev-parse HEAD",
        shell=True,
        cwd=origin,
        text=True,
    ).strip()
    with pytest.raises(InputError, match="cannot be downloaded"):
        download_images(monkeypatch, "plantvillage-tomato", url=origin.as_uri(), commit="1" * 40)
    images = download_images(monkeypatch, "plantvillage-tomato", url=origin.as_uri(), commit=commit)
    assert [(image.label, image.group[-3:]) for image in images] == [
        ("healthy", "7.0"),
        ("healthy", "7.0"),
        ("healthy", ""),
        ("spider_mites", ""),
    ]
