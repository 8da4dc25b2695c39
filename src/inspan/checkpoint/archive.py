"""The zip archive that `torch.save` writes: a pickle, and a plain record for each storage."""

import os
import re
import struct
import zipfile
from pathlib import Path

from inspan.checkpoint.files import damaged, read_bytes

CONVERT = "Download it again, or load the model in transformers and call save_pretrained."
_STORAGE = re.compile(r"[^/]*/data/[^/]+")
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def storage_spans(path: Path) -> dict[int, int]:
    """Where in the file each storage begins, and its bytes."""
    if read_bytes(path, limit=64).startswith(b"\x80"):
        raise damaged(path, "is in the format of PyTorch before 1.6", CONVERT)
    spans = {}
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if not _STORAGE.fullmatch(record.filename) or not record.file_size:
                    continue
                if record.compress_type != zipfile.ZIP_STORED:
                    raise damaged(path, "has been compressed", CONVERT)
                header = os.pread(file.fileno(), _LOCAL_HEADER.size, record.header_offset)
                start = record.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
                spans[start] = record.file_size
    except (zipfile.BadZipFile, struct.error, OSError, ValueError, NotImplementedError):
        raise damaged(path, "is cut short, or is not a PyTorch file") from None
    return spans
