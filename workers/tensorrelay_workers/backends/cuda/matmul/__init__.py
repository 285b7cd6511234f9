"""Plans for `matmul`: cuBLAS or cuBLASLt where it can do the products, generated kernels elsewhere."""

from tensorrelay_workers.backends.base import Backend, Plan
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.matmul import generated, library
from tensorrelay_workers.backends.cuda.matmul.library import Libraries
from tensorrelay_workers.backends.cuda.matmul.problem import Problem
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.backends.staging import joined, with_staging
from tensorrelay_workers.protocol.dtypes import COMPLEXES
from tensorrelay_workers.protocol.fused import INPUT, SCALAR, Node
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature


def prepare(backend: Backend, device: Device, libraries: Libraries, signature: Signature) -> Plan:
    if signature.operands[2].layout.size == 0:
        return NOTHING
    if signature.params["accumulator"] in COMPLEXES and signature.operands[0].layout.size == 0:
        return _without_terms(backend, signature.operands[2])

    def choose(safe: Signature) -> Plan:
        problem = Problem.of(safe)
        if dtype := library.operand_type(problem, device.arch):
            return library.plan(backend, device, libraries, problem, dtype)
        return generated.plan(device, problem)

    return with_staging(backend, signature, choose)


def _without_terms(backend: Backend, out: Operand) -> Plan:
    """`beta * out`, for a complex product with k = 0, which neither cuBLAS nor our own kernels take."""
    dtype, written = out.layout.dtype, Operand("output", WRITE, 0, out.layout)
    if not out.access & READ:
        fill = backend.prepare(Signature("fill", (written,), {}))
        return joined([fill], lambda run: lambda blocks, scalars: run(blocks[2:3], (0,)))
    nodes = Node(INPUT, dtype), Node(SCALAR, "float64"), Node("multiply", dtype, (0, 1), (dtype, dtype))
    scale = backend.prepare(
        Signature("fused", (Operand("input", READ, 0, out.layout), written), {"nodes": nodes})
    )
    return joined([scale], lambda run: lambda blocks, scalars: run([blocks[2]] * 2, scalars[1:]))
