"""A directory of generated C sources: renders templates into it, copies runtime files into it, and compiles it."""

import re
import shutil
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import numpy as np

from firmware_gen.compiler.codegen.c_syntax import LINE_WIDTH, format_c_array, format_c_string, sanitize_c_comment
from firmware_gen.targets.class_identifiers import make_class_identifiers
from firmware_gen.targets.toolchain import LANGUAGE_FLAGS, Toolchain
from firmware_gen.utils.external_tools import run_tool
from firmware_gen.utils.threads import map_in_threads


@dataclass(frozen=True)
class ExternalLibrary:
    """A prebuilt C++ static library at `path`, in the source checkout `root`."""

    root: Path
    path: Path
    include_directories: tuple[Path, ...]
    # Whether the library uses the hard-float calling convention, which its callers must then use too.
    hard_float: bool


@dataclass
class SourceTree:
    """The files under `directory` and their compiler settings. Each path of type `str` is relative to `directory`."""

    directory: Path
    sources: list[str] = field(default_factory=list)
    include_directories: list[str] = field(default_factory=list)
    defines: dict[str, int | str] = field(default_factory=dict)
    external_library: ExternalLibrary | None = None

    def write_template(self, path: str, template_name: str, /, **values: object) -> str:
        """Render `templates/<template_name>.j2` with `values` to `path`, and return `path`."""
        text = _JINJA_ENVIRONMENT.get_template(f"{template_name}.j2").render(values)
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / path).write_text(text, encoding="utf-8", newline="\n")
        return path

    def copy_files(self, subdirectory: str, *files: Path) -> list[str]:
        """Copy `files` to `subdirectory`, and return the new paths of the C and C++ source files among them."""
        (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, self.directory / subdirectory / file.name)
        return [f"{subdirectory}/{file.name}" for file in files if file.suffix in LANGUAGE_FLAGS]

    def add_component(self, subdirectory: str, *files: Path) -> None:
        """Copy `files` to `subdirectory`, and add the sources to the build and `subdirectory` to the include path."""
        self.sources += self.copy_files(subdirectory, *files)
        self.include_directories.append(subdirectory)

    def compile_sources(
        self, sources: list[str], toolchain: Toolchain, object_directory: Path, *extra_flags: str
    ) -> list[Path]:
        """Compile `sources` in parallel, and return their object files, which are in `object_directory`."""
        flags = [*toolchain.get_compile_flags(), *extra_flags]
        flags += [f"-I{directory}" for directory in self.include_directories]
        flags += [f"-D{name}={value}" for name, value in self.defines.items()]
        if self.external_library:
            flags += [f"-isystem{directory}" for directory in self.external_library.include_directories]

        def compile_source(source: str) -> Path:
            suffix, object_path = Path(source).suffix, get_object_path(source, object_directory)
            compiler = toolchain.get_compiler_command(is_cpp=suffix == ".cc")
            run_tool([*compiler, *flags, *LANGUAGE_FLAGS[suffix], "-c", source, "-o", object_path], self.directory)
            return object_path

        return list(map_in_threads(compile_source, sources))


def get_object_path(source: str, object_directory: Path) -> Path:
    return object_directory / f"{source.replace('/', '_')}.o"


def _compute_float_sort_key(value: float) -> int:
    """Return the int32 sort key of the non-negative float threshold `value`, matching the C macro SCORE_SORT_KEY.

    A threshold of zero gets -1, which is the key of -0.0, so that both -0.0 and +0.0 compare as at least the threshold.
    """
    return int(np.float32(value).view(np.int32)) if value else -1


def _quote_cmake_string(text: str) -> str:
    return '"' + re.sub(r'([\\"$;])', r"\\\1", text) + '"'


def _wrap_initializer(text: str) -> str:
    """Wrap a C initializer into lines, without breaking inside `.field = value`."""
    return textwrap.fill(
        text.replace(" = ", "\0"),
        # The margin leaves space for the template's indentation and braces.
        LINE_WIDTH - 16,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " = ")


_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent.parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_JINJA_ENVIRONMENT.filters.update(
    string=format_c_string,
    comment=sanitize_c_comment,
    class_identifiers=make_class_identifiers,
    numbers=format_c_array,
    wrapped=_wrap_initializer,
    cmake=_quote_cmake_string,
    float_sort_key=_compute_float_sort_key,
)
