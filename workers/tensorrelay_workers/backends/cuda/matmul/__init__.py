"""Plans for `matmul`: cuBLAS where it can do the products, generated kernels elsewhere."""

from tensorrelay_workers.backends.base import Backend, Plan
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.matmul import generated, library
from tensorrelay_workers.backends.cuda.matmul.cublas import Cublas
from tensorrelay_workers.backends.cuda.matmul.problem import Problem
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.backends.staging import with_staging
from tensorrelay_workers.protocol.signature import Signature


def prepare(backend: Backend, device: Device, cublas: Cublas, signature: Signature) -> Plan:
    if signature.operands[2].layout.size == 0:
        return NOTHING

    def choose(safe: Signature) -> Plan:
        problem = Problem.of(safe)
        if library.suits(problem, device.arch):
            return library.plan(backend, device, cublas, problem)
        return generated.plan(device, problem)

    return with_staging(backend, signature, choose)
