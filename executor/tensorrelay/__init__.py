"""A distributed async tensor executor: a Ray cluster with the programming model of one GPU."""

from tensorrelay._core.executor import Executor
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops.tensor_op import TensorOpArgs
from tensorrelay_workers.kernels.args import TensorCompilationArg, TensorInputsCompilationArg
from tensorrelay_workers.kernels.registry import (
    KernelDescriptor,
    KernelPrecision,
    KernelQuery,
    KernelTarget,
    TensorKernelRegistry,
)
from tensorrelay_workers.protocol.errors import (
    CompileError,
    Error,
    OpCancelledError,
    OpError,
    OutOfMemoryError,
    UsageError,
    WorkerLostError,
)

__all__ = [
    "CompileError",
    "DenseTensor",
    "Error",
    "Executor",
    "KernelDescriptor",
    "KernelPrecision",
    "KernelQuery",
    "KernelTarget",
    "OpCancelledError",
    "OpError",
    "OutOfMemoryError",
    "TensorCompilationArg",
    "TensorInputsCompilationArg",
    "TensorKernelRegistry",
    "TensorOpArgs",
    "Token",
    "UsageError",
    "WorkerLostError",
]
