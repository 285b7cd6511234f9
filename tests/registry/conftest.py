import pytest

import tensorrelay as tr


@pytest.fixture
def register(ex):
    """Registers on the shared executor, for this test only."""
    ids = []

    def add(name, source, dtype="float32", target=tr.KernelTarget.GENERIC, version=2):
        ids.append(ex.kernels.register(name, version, tr.KernelPrecision(dtype), target, 1, [], source))
        return ids[-1]

    yield add
    for kernel in ids:
        ex.kernels.remove(kernel)


@pytest.fixture
def native(ex, register):
    """Registers C or CUDA C, whichever the workers run. `EACH(i, n)` loops over the work in either."""
    cuda = ex.workers[0].device == "cuda"

    def add(name, source, dtype="float32"):
        first, step = ("blockIdx.x * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x") if cuda else (0, 1)
        source = f"#define EACH(i, n) for (long i = {first}; i < (n); i += {step})\n{source}"
        source = source.replace("KERNEL", "__global__ void" if cuda else "void")
        return register(name, source, dtype, tr.KernelTarget.GPU if cuda else tr.KernelTarget.CPU)

    return add
