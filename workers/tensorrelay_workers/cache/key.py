"""The name of a binary: a digest of everything that decides its bytes."""

import hashlib

from tensorrelay_workers.backends.base import Compiler
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical

FORMAT = 1


def cache_key(source: KernelSource, compiler: Compiler) -> str:
    fields = {
        "format": FORMAT,
        "args": source.args,
        "source": hashlib.sha256(source.text.encode()).digest(),
        "options": (*compiler.options, *source.options),
        "compiler": compiler.version,
        "target": compiler.target,
    }
    return hashlib.sha256(canonical.pack(fields)).hexdigest()
