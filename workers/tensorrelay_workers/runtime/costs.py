"""Guesses how long an op takes, which decides whether it runs off the loop thread."""

import math

from tensorrelay_workers.backends import concat, library, sparse
from tensorrelay_workers.kernels import fused, ir
from tensorrelay_workers.protocol.fused import positions
from tensorrelay_workers.protocol.signature import Signature

_CORES_A_GPU = 400
_TRANSFERS = ("import", "export")


def cost_of(signature: Signature, *, on_gpu: bool) -> float:
    """In microseconds."""
    if signature.kind in ("call", "object", "file", "arrive") or signature.params.get("language") == "c":
        return math.inf
    if signature.kind == "wait":
        return 3
    if signature.kind == "collective":
        return 100  # For each stretch between two waits.
    if signature.kind == "library" and (not on_gpu or library.blocks_on_a_gpu(signature)):
        return math.inf if on_gpu else library.cost(signature)
    if signature.kind == "concat":
        return sum(cost_of(part.signature, on_gpu=on_gpu) for part in concat.parts_of(signature))
    layouts = [operand.layout for operand in signature.operands]
    flops = 2 * layouts[2].size * layouts[0].shape[-1] if signature.kind == "matmul" else 0
    if signature.kind in ("spmm", "sddmm"):
        flops = 50 * sparse.Problem.of(signature).work
    if nodes := signature.params.get("nodes"):
        size = max(layout.size for layout in (*layouts, *positions(signature.params)))
        flops = 10 * size * ir.cost(fused.build(nodes)[0])
    on_a_core = sum(layout.nbytes for layout in layouts) / 5_000 + flops / 50_000
    # The host does the work of a transfer, and only starts a kernel.
    return 3 + on_a_core / (_CORES_A_GPU if on_gpu and signature.kind not in _TRANSFERS else 1)
