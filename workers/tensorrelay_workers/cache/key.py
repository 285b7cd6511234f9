"""The name of a binary: a digest of everything that decides its bytes."""

import hashlib

from tensorrelay_workers.cache.entry import FORMAT
from tensorrelay_workers.kernels.source import Compiler, KernelSource
from tensorrelay_workers.protocol import canonical


def cache_key(source: KernelSource, compiler: Compiler) -> str | None:
    """None if the binary depends on something that no key can cover. Such a kernel is never cached."""
    included = compiler.included(source)
    if included is None:
        return None
    return digest(
        name=source.name,
        args=source.args,
        source=hashlib.sha256(source.text.encode()).digest(),
        included=included,
        options=(*compiler.options, *source.options),
        compiler=compiler.version,
        target=compiler.target,
    )


def digest(**fields: object) -> str:
    return hashlib.sha256(canonical.pack({"format": FORMAT, **fields})).hexdigest()
