import pytest

from firmware_gen.utils.errors import InputError
from tests.support.datasets import UNUSUAL_LABELS, list_images
from tests.support.images import write_images

# The header text and the row template of each CSV dialect.
DIALECTS = {
    "semicolons and a byte-order mark": ("\ufeffPath;Label\r\n", '{path};"{label}"\r\n'),
    "no header": ("\ufeff", '{path},"{label}"\n'),
    "backslashes and blank rows": ("path,label\n\n", '.\\{windows_path},"{label}"\n,\n\n'),
    "title row": ("Leaves, May 2026;;\n;;\nFile name;Disease;\n", "{path};{label};\n"),
    "Excel separator line": ("sep=;\nclass;notes;image\n", "{label};seen twice;{path}\n"),
    "tabs": ("path\tlabel\n", "{path}\t{label}\n"),
    "spaces and CR line endings": ("path, label\r", '{path} , "{label}"\r'),
    "pandas index": (",path,label\n", '7,{path},"{label}"\n'),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_gives_same_images_as_standard_csv(dialect, tmp_path):
    paths = [path.relative_to(tmp_path) for path in sorted(write_images(tmp_path / "img", count=2).glob("*/*"))]
    entries = list(zip(paths, UNUSUAL_LABELS * 2, strict=True))

    def write_and_read_table(header, row_template):
        rows = [
            row_template.format(path=path, windows_path=str(path).replace("/", "\\"), label=label)
            for path, label in entries
        ]
        (tmp_path / "list.csv").write_bytes((header + "".join(rows)).encode())
        return list_images(tmp_path / "list.csv")

    standard_images = write_and_read_table("path,label\n", '{path},"{label}"\n')
    assert [(image.path, image.label) for image in standard_images] == [
        (tmp_path / path, label) for path, label in entries
    ]
    assert write_and_read_table(*DIALECTS[dialect]) == standard_images


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("path,label\na.jpg,café".encode("cp1252"), "Save it as 'CSV UTF-8'"),
        (b"path,label\na.jpg,cat\nb.jpg,", "Row 3 .* has no label"),
        (b"path,label\n,cat\nb.jpg,dog", "Row 2 .* has no path"),
        (b"path,label\na,cat\nb.jpg,dog", "Row 2 .* no image extension"),
        (b"a.jpg,cat,dog", "2 columns that could contain"),
        (b"path,label,split\na.jpg,cat,dev", "the split 'dev'"),
        (b"", "lists no images"),
    ],
)
def test_error_for_invalid_table_names_the_cause(content, expected_message, tmp_path):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        list_images(tmp_path / "list.csv")


@pytest.mark.parametrize("heading", ["set", "Subset", "data set", "partition", "Usage"])
def test_column_with_ambiguous_heading_assigns_splits_only_if_its_cells_are_split_names(heading, tmp_path):
    table = tmp_path / "list.csv"
    table.write_text(f"path,label,{heading}\na.jpg,cat,Training\nb.jpg,dog,test\n")
    assert [image.split for image in list_images(table)] == ["train", "test"]
    table.write_text(f"path,label,{heading}\na.jpg,cat,2024\n")
    assert [image.split for image in list_images(table)] == [None]
