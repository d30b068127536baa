"""The disk cache of compiled kernels and tuning choices. It can be deleted at any time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECK = 16  # bytes of checksum at the end of each entry
_NO_CACHE = (OSError, RuntimeError)  # The second is for a user who has no home.


def folder() -> Path:
    return Path(os.environ.get("CUONNX_CACHE_DIR") or Path.home() / ".cache" / "cuonnx")


def entries() -> dict[Path, int]:
    """The size of each. Anything else in the folder is not ours."""
    return {path: path.stat().st_size for path in folder().glob("[0-9a-f]" * 2 * _CHECK)}


def load(key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing or damaged."""
    try:
        entry = _path(key).read_bytes()
    except _NO_CACHE:
        return None
    data = entry[:-_CHECK]
    return data if entry[-_CHECK:] == _digest(key.encode() + data) else None


def store(key: str, data: bytes) -> None:
    """Other processes see all of an entry or none. An unwritable cache is left as it is."""
    with contextlib.suppress(*_NO_CACHE):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data + _digest(key.encode() + data))
        os.replace(file.name, path)


def _path(key: str) -> Path:
    return folder() / _digest(key.encode()).hex()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_CHECK).digest()
