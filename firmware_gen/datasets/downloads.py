"""Downloads public datasets by name, verifies their hashes, and stores them in the cache."""

import hashlib
import json
import tempfile
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from firmware_gen.datasets.archives import CACHE_CATEGORY, extract_archive, find_dataset_root
from firmware_gen.datasets.directories import walk_images
from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.utils.app_directories import get_or_create_cache_entry
from firmware_gen.utils.errors import BuildError, InputError
from firmware_gen.utils.external_tools import find_tool, run_tool
from firmware_gen.utils.portable_names import PathSanitizer
from firmware_gen.utils.terminal import create_progress_bar, print_status

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**20
MAX_DOWNLOAD_BYTES = 2**30


@dataclass(frozen=True)
class ArchiveDataset:
    """A dataset that is published as one archive."""

    url: str
    sha256: str
    attribution: str

    def download(self, output_directory: Path) -> None:
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
            archive = Path(temporary_directory) / "download"
            try:
                with (
                    urllib.request.urlopen(self.url, timeout=TIMEOUT_SECONDS) as response,
                    archive.open("wb") as file,
                    create_progress_bar() as progress_bar,
                ):
                    task = progress_bar.add_task("Downloading", total=response.length)
                    while file.tell() < MAX_DOWNLOAD_BYTES and (chunk := response.read(CHUNK_BYTES)):
                        digest.update(chunk)
                        progress_bar.advance(task, file.write(chunk))
            except (OSError, HTTPException) as error:
                raise InputError(f"{self.url} cannot be downloaded ({error}). Pass a local copy as --data.") from error
            if digest.hexdigest() != self.sha256:
                raise InputError(f"The download from {self.url} has the wrong SHA-256, and was deleted. Try again.")
            extract_archive(archive, output_directory)

    def load_group_lookup(self, _root: Path) -> Callable[[ImageRecord], str]:
        """Return a function that gives an image's group ID, which is always "" (no group) for an archive dataset.

        A group is a set of images of one subject, which must all be assigned to the same split.
        """
        return lambda _image: ""


@dataclass(frozen=True)
class GitDataset:
    """A dataset in a Git repository. Git fetches only the selected classes, and verifies them against `commit`."""

    url: str
    commit: str
    attribution: str
    # Maps each repository directory that contains class directories to its split name, or to "" for unsplit data.
    split_by_directory: dict[str, str]
    # The label for each class directory to download.
    label_by_directory: dict[str, str]
    # The repository path of PlantVillage's JSON file that identifies the leaf in each image.
    leaf_map_file: str | None = None

    def download(self, output_directory: Path) -> None:
        with tempfile.TemporaryDirectory(dir=output_directory.parent, ignore_cleanup_errors=True) as repository:

            def run_git(*arguments: str, stdin_text: str = "") -> str:
                return run_tool([find_tool("git"), *arguments], Path(repository), stdin_text=stdin_text)

            try:
                run_git("init", "--quiet")
                run_git("remote", "add", "origin", self.url)
                run_git("fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", self.commit)
                # A new tree is built and checked out, because the commit has file names that Windows forbids.
                entries = self._select_tree_entries(run_git("ls-tree", "-rz", self.commit))
                run_git("update-index", "-z", "--index-info", stdin_text=entries)
                tree = run_git("write-tree", "--missing-ok").strip()
                run_git("read-tree", "--empty")
                work_tree_option = f"--work-tree={output_directory.resolve()}"
                run_git("-c", "core.longpaths=true", work_tree_option, "read-tree", "--reset", "-u", tree)
            except BuildError as error:
                raise InputError(f"{self.url} cannot be downloaded. {error}") from error
        if not any(walk_images(output_directory)):
            raise InputError(f"{self.url} has none of the expected class directories.")

    def _select_tree_entries(self, ls_tree_output: str) -> str:
        """Return the entries of `git ls-tree -z` to download, with each path changed to SPLIT/LABEL/FILE."""
        local_prefixes = {
            PurePosixPath(parent, class_directory): PurePosixPath(split, label)
            for parent, split in self.split_by_directory.items()
            for class_directory, label in self.label_by_directory.items()
        }
        if self.leaf_map_file:
            local_prefixes[PurePosixPath(self.leaf_map_file)] = PurePosixPath(self.leaf_map_file)
        entries, sanitize_path = [], PathSanitizer()
        for blob, _, name in (entry.partition("\t") for entry in ls_tree_output.split("\0")):
            path = PurePosixPath(name)
            if prefix := next((ancestor for ancestor in (path, *path.parents) if ancestor in local_prefixes), None):
                entries.append(f"{blob}\t{sanitize_path(local_prefixes[prefix] / path.relative_to(prefix))}\0")
        return "".join(entries)

    def load_group_lookup(self, root: Path) -> Callable[[ImageRecord], str]:
        """Return a function that gives an image's group ID: the ID of the plant leaf that it shows, or "" if unknown.

        PlantVillage has about four images of each leaf.
        """
        leaf_map = json.loads((root / self.leaf_map_file).read_bytes()) if self.leaf_map_file else {}
        directory_by_label = {label: directory for directory, label in self.label_by_directory.items()}

        def get_leaf_id(image: ImageRecord) -> str:
            # A file is named UUID___KEY, optionally followed by " copy".
            key = image.path.stem.rpartition("___")[2].partition("copy")[0].strip().lower()
            leaf_ids = leaf_map.get(key, [])
            # A key can occur in several classes. Each leaf ID contains the name of its class directory.
            matches = (
                leaf_id for leaf_id in leaf_ids if len(leaf_ids) == 1 or directory_by_label[image.label] in leaf_id
            )
            return next(matches, "")

        return get_leaf_id


PUBLIC_DATASETS: dict[str, ArchiveDataset | GitDataset] = {
    "cifar10": ArchiveDataset(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        "Krizhevsky 2009",
    ),
    "cifar100": ArchiveDataset(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
        "Krizhevsky 2009",
    ),
    "plantvillage-tomato": GitDataset(
        "https://github.com/spMohanty/PlantVillage-Dataset",
        "40789680ba2e6382608dba47b397688fcbd0d04a",
        "Hughes and Salathé 2015; Mohanty, Hughes and Salathé 2016; CC BY-SA 3.0",
        {"raw/color": ""},
        {
            "Tomato___Bacterial_spot": "bacterial_spot",
            "Tomato___Early_blight": "early_blight",
            "Tomato___healthy": "healthy",
            "Tomato___Late_blight": "late_blight",
            "Tomato___Leaf_Mold": "leaf_mold",
            "Tomato___Tomato_mosaic_virus": "mosaic_virus",
            "Tomato___Septoria_leaf_spot": "septoria_leaf_spot",
            "Tomato___Spider_mites Two-spotted_spider_mite": "spider_mites",
            "Tomato___Target_Spot": "target_spot",
            "Tomato___Tomato_Yellow_Leaf_Curl_Virus": "yellow_leaf_curl_virus",
        },
        leaf_map_file="leaf-map.json",
    ),
    "plantdoc-tomato": GitDataset(
        "https://github.com/pratikkayal/PlantDoc-Dataset",
        "3f08481677ad637c7f3e3cb41127feab0635b6c6",
        "Singh et al. 2020; CC BY 4.0",
        {"train": "train", "test": "test"},
        {
            "Tomato leaf bacterial spot": "bacterial_spot",
            "Tomato Early blight leaf": "early_blight",
            "Tomato leaf": "healthy",
            "Tomato leaf late blight": "late_blight",
            "Tomato mold leaf": "leaf_mold",
            "Tomato leaf mosaic virus": "mosaic_virus",
            "Tomato Septoria leaf spot": "septoria_leaf_spot",
            "Tomato leaf yellow virus": "yellow_leaf_curl_virus",
        },
    ),
}


def download_dataset(name: str) -> Path:
    """Download the dataset `name` unless it is already cached, and return its root directory."""
    dataset = PUBLIC_DATASETS[name]

    def populate_entry(directory: Path) -> None:
        print_status(f"Downloading {name} ({dataset.attribution}) from {dataset.url}.")
        dataset.download(directory)

    return find_dataset_root(get_or_create_cache_entry(CACHE_CATEGORY, name, populate_entry))
