"""Caches compiled object files by content, so that unchanged C code is compiled only once across tests and runs."""

import hashlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

CACHE_VARIABLE = "TEST_OBJECT_CACHE"
MAX_UNUSED_SECONDS = 7 * 24 * 3600
# Group 1 is the file name, or empty if the directive names a macro.
INCLUDE_DIRECTIVE = re.compile(rb'^\s*#\s*include\s*(?:["<](?:[^">]*/)?([^">/]+)[">])?', re.MULTILINE)

_run_uncached = subprocess.run


def run_with_object_cache(command, *arguments, **options):
    """Behave like `subprocess.run`, but reuse the output of an identical `... -c SOURCE -o OBJECT` command."""
    if not (options.get("cwd") and _is_cacheable(command)):
        return _run_uncached(command, *arguments, **options)
    project_directory = Path(options["cwd"])
    object_path = project_directory / command[-1]
    cached_path = Path(os.environ[CACHE_VARIABLE], _compute_key(command, project_directory))
    if cached_path.exists():
        shutil.copyfile(cached_path, object_path)
        cached_path.touch()
        return subprocess.CompletedProcess(command, 0, "", "")
    result = _run_uncached(command, *arguments, **options)
    if result.returncode == 0:
        # The rename is atomic, so another pytest worker never reads a partial file.
        shutil.copyfile(object_path, cached_path.with_suffix(f".{os.getpid()}")).replace(cached_path)
    return result


def remove_unused_objects(cache_directory):
    """Delete the cached objects that no test has used for MAX_UNUSED_SECONDS."""
    for path in cache_directory.iterdir():
        if path.stat().st_mtime < time.time() - MAX_UNUSED_SECONDS:
            path.unlink()


def _is_cacheable(command):
    """Return whether `command` compiles one file, using only the compiler's own headers and the project's files."""
    if not isinstance(command, list) or command[-4::2] != ["-c", "-o"]:
        return False
    # The key does not cover files outside the project directory, which are named by absolute paths.
    return not any(str(argument).startswith(("/", "-I/", "-isystem")) for argument in command[1:-1])


def _compute_key(command, project_directory):
    """Return a hash of the compiler, its arguments, the source file and the project headers that it may include."""
    source_path = project_directory / command[-3]
    compiler_status = Path(shutil.which(command[0])).stat()
    digest = hashlib.sha256(repr((command[:-1], compiler_status.st_size, compiler_status.st_mtime_ns)).encode())
    digest.update(hashlib.sha256(source_path.read_bytes()).digest())
    for header_path in _find_included_headers(source_path, project_directory):
        digest.update(bytes(header_path.relative_to(project_directory)))
        digest.update(hashlib.sha256(header_path.read_bytes()).digest())
    return digest.hexdigest()


def _find_included_headers(source_path, project_directory):
    """Return the project headers that `source_path` includes, directly or indirectly. They are matched by file name.

    If an #include directive names a macro, return all the project's headers.
    """
    all_headers = sorted(project_directory.rglob("*.[ch]"))
    included_names, pending_paths = set(), [source_path]
    while pending_paths:
        new_names = set(map(bytes.decode, INCLUDE_DIRECTIVE.findall(pending_paths.pop().read_bytes()))) - included_names
        if "" in new_names:
            return all_headers
        included_names |= new_names
        pending_paths += [path for path in all_headers if path.name in new_names]
    return [path for path in all_headers if path.name in included_names]
