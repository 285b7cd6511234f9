"""Plans for `matmul`: cuBLAS or cuBLASLt where it can do the products, generated kernels elsewhere."""

from tensorrelay_workers.backends.base import Backend, Plan
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.matmul import generated, library
from tensorrelay_workers.backends.cuda.matmul.library import Libraries
from tensorrelay_workers.backends.cuda.matmul.problem import Problem
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.backends.staging import with_staging
from tensorrelay_workers.protocol.signature import Signature


def prepare(backend: Backend, device: Device, libraries: Libraries, signature: Signature) -> Plan:
    if signature.operands[2].layout.size == 0:
        return NOTHING

    def choose(safe: Signature) -> Plan:
        problem = Problem.of(safe)
        if dtype := library.operand_type(problem, device.arch):
            return library.plan(backend, device, libraries, problem, dtype)
        return generated.plan(device, problem)

    return with_staging(backend, signature, choose)
