"""A node's kernels on disk. Whatever is wrong with the folder or a file in it costs only a compile."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from tensorrelay_workers.cache.key import FORMAT
from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.errors import UsageError

MAX_ENTRY_BYTES = 64 << 20


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        try:
            with self._path(key).open("rb") as file:
                data = file.read(min(os.fstat(file.fileno()).st_size, MAX_ENTRY_BYTES))
            entry = canonical.unpack(data, "cache entry", max_bytes=MAX_ENTRY_BYTES)
        except (OSError, UsageError):
            return None
        binary = entry.get("binary") if isinstance(entry, dict) else None
        return binary if isinstance(binary, bytes) and entry == _entry(key, binary) else None

    def put(self, key: str, binary: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part") as file:
                file.write(canonical.pack(_entry(key, binary)))
                file.flush()
                os.replace(file.name, self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.kernel"


def _entry(key: str, binary: bytes) -> dict[str, object]:
    return {"format": FORMAT, "key": key, "sha256": hashlib.sha256(binary).digest(), "binary": binary}
