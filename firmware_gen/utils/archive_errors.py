"""The exception types that the standard library raises for a corrupt or encrypted zip or tar file."""

import lzma
import tarfile
import zipfile
import zlib
from compression import zstd

DECOMPRESSION_ERRORS = zlib.error, lzma.LZMAError, zstd.ZstdError
ARCHIVE_ERRORS = zipfile.BadZipFile, tarfile.TarError, *DECOMPRESSION_ERRORS, EOFError, KeyError, RuntimeError, OSError
