"""The error for a name that the namespace lacks, which shows what to use instead."""

from tensorrelay._api import dispatch

_INSTEAD = {
    "ElementwiseKernel ReductionKernel": (
        "Write it with array operators, which are fused into one kernel. Or register an expression or CUDA C "
        "with ex.kernels.register, and run it with ex.launch (docs/registry.md)"
    ),
    "RawKernel RawModule Function Module compile_with_cache": (
        "Register the CUDA C with ex.kernels.register, and run it with ex.launch(name, *args, grid=..., "
        "block=...) (docs/registry.md)"
    ),
    "MemoryPool MemoryAsyncPool PinnedMemoryPool set_allocator set_pinned_memory_allocator using_allocator "
    "malloc_managed malloc_async alloc alloc_pinned_memory set_limit get_limit": (
        "Each worker has its own pool. Limit it with tr.Executor(memory_limit=...), beyond which tensors "
        "spill (docs/memory.md)"
    ),
    "total_bytes free_bytes n_free_blocks memGetInfo": (
        "Only live tensors are counted: by the pool's used_bytes(), and by ex.stats() for each worker"
    ),
    "nvtx profiler profile": "For a timeline, use `with ex.trace(path):` (docs/tracing.md)",
    "begin_capture end_capture Graph": "For a graph, use `with ex.capture() as graph:` (docs/replay.md)",
    "matrix asmatrix bmat": "Use an array of two dimensions, with @ for products and np.block for blocks",
    "ma": "Keep the mask as an array of its own, for where=, np.where or the nan functions",
    "frompyfunc": "An array holds only numbers. Use np.vectorize",
    "polynomial": "Use np.poly1d, np.polyfit and np.polyval, or numpy.polynomial on host arrays",
}


def missing(owner: str, name: str) -> AttributeError:
    """`owner` is the path within the namespace of one of CuPy's modules or classes, or empty."""
    otherwise = (
        "docs/numpy.md lists what has a meaning here, under CuPy programs" if owner else dispatch.INSTEAD
    )
    instead = next((text for names, text in _INSTEAD.items() if name in names.split()), otherwise)
    return AttributeError(f"{f'tensorrelay.numpy.{owner}'.rstrip('.')} has no {name}. {instead}")
