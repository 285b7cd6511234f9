"""Collectives: one op on each worker involved, which then talk among themselves."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tensorrelay._arrays.axes import axis_of
from tensorrelay._core import replicas
from tensorrelay._core.driver import Driver
from tensorrelay._core.lane import BYTES_A_UNIT
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, joins
from tensorrelay._ops.parts import Part, submit
from tensorrelay_workers.protocol.collective import COMBINERS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.signature import READ, WRITE

SMALL_BYTES = 1 << 20
"""Up to here the time is in the hops rather than the bytes, and a tree has the fewest."""
NEAR_BYTES = 8 << 30
"""Beyond this, chunks cut for shared memory would be too many to plan."""

Move = tuple[DenseTensor, DenseTensor]
Uses = Sequence[tuple[DenseTensor, int]]
"""One worker's operands, each with its access."""


def all_reduce(driver: Driver, site: str, tensors: Any, op: Any = "sum", after: Any = ()) -> Token[None]:
    name = op_of(site)
    tensors = _one_a_worker(name, "tensors", tensors)
    layout = _alike(name, "tensors", tensors)
    parts = [[(tensor, READ | WRITE)] for tensor in tensors]
    token = _submit(driver, site, "all_reduce", parts, layout.nbytes, after, op=_reduction(name, op, layout))
    replicas.overwritten(tensors)
    return token


def merge_totals(driver: Driver, site: str, totals: Sequence[DenseTensor], op: str) -> Token[None]:
    """An all-reduce of the partial states of a reduction, a row each."""
    parts = [[(tensor, READ | WRITE)] for tensor in totals]
    return _submit(driver, site, "all_reduce", parts, totals[0]._layout.nbytes, (), op=op, totals=True)


def broadcast(driver: Driver, site: str, tensors: Any, root: Any = 0, after: Any = ()) -> Token[None]:
    name = op_of(site)
    tensors, root = _one_a_worker(name, "tensors", tensors), checks.integer(name, "root", root)
    layout = _alike(name, "tensors", tensors)
    if not 0 <= root < len(tensors):
        raise UsageError(f"{name}: root is a position in the list, from 0 to {len(tensors) - 1}, got {root}")
    parts = [[(tensor, READ if rank == root else WRITE)] for rank, tensor in enumerate(tensors)]
    with driver.lock:
        token = _submit(driver, site, "broadcast", parts, layout.nbytes, after, root=root)
        for tensor in tensors:
            replicas.copied(site, tensors[root], tensor)
        replicas.overwritten(tensors)
    return token


def all_gather(
    driver: Driver, site: str, outputs: Any, inputs: Any, axis: Any = 0, after: Any = ()
) -> Token[None]:
    name = op_of(site)
    outputs, inputs, parts = _paired(name, outputs, inputs)
    whole = _alike(name, "outputs", outputs)
    axis, extents = _cuts(name, "inputs", inputs, "outputs", whole, axis)
    token = _submit(driver, site, "all_gather", parts, whole.nbytes, after, axis=axis, extents=extents)
    replicas.overwritten(outputs)
    return token


def reduce_scatter(
    driver: Driver, site: str, outputs: Any, inputs: Any, op: Any = "sum", axis: Any = 0, after: Any = ()
) -> Token[None]:
    name = op_of(site)
    outputs, inputs, parts = _paired(name, outputs, inputs)
    whole = _alike(name, "inputs", inputs)
    axis, extents = _cuts(name, "outputs", outputs, "inputs", whole, axis)
    op = _reduction(name, op, whole)
    return _submit(
        driver, site, "reduce_scatter", parts, whole.nbytes, after, op=op, axis=axis, extents=extents
    )


def all_to_all(driver: Driver, site: str, outputs: Any, inputs: Any, after: Any = ()) -> Token[None]:
    name = op_of(site)
    outputs, inputs = _listed(name, "outputs", outputs), _listed(name, "inputs", inputs)
    _require_as_many(name, outputs, inputs)
    dsts = [_slots(name, f"outputs[{at}]", each, len(inputs)) for at, each in enumerate(outputs)]
    srcs = [_slots(name, f"inputs[{at}]", each, len(inputs)) for at, each in enumerate(inputs)]
    _paired(name, [row[0] for row in dsts], [row[0] for row in srcs])
    moves = []
    for i, row in enumerate(srcs):
        for j, src in enumerate(row):
            _require_match(name, f"outputs[{j}][{i}]", dsts[j][i], f"inputs[{i}][{j}]", src)
            moves.append((dsts[j][i], src))
    return _exchange(driver, site, moves, [each for each in outputs if isinstance(each, DenseTensor)], after)


def exchange(
    driver: Driver, site: str, moves: Iterable[Move], after: Any = (), *, filled: Iterable[DenseTensor] = ()
) -> Token[None]:
    """Copies each (dst, src), as if all were read before any is written. The dsts must not overlap.

    `filled` names tensors of which the dsts make up every element. One that is a whole buffer is then mended
    and, if it is new, not zeroed first.
    """
    kept, filled = [], list(filled)
    for dst, src in moves:
        _require_match(op_of(site), "a destination", dst, "its source", src)
        if dst._layout.size:
            kept.append((dst, src))
        elif not hasattr(dst._buffer, "token") and dst._buffer.node is None:
            filled.append(dst)  # A new buffer has to be made by some op.
    if not kept and not filled:
        return joins.wait(driver, site, driver.dependencies(site, after))
    return _exchange(driver, site, kept, filled, after)


def copy(
    driver: Driver, site: str, dst: DenseTensor, src: DenseTensor, after: Any, *, metered: bool
) -> Token[None]:
    """If it is `metered`, each part has a first gate, which the caller opens."""
    return _exchange(driver, site, [(dst, src)], (), after, metered=metered)


def _exchange(
    driver: Driver, site: str, moves: Sequence[Move], filled: Sequence[DenseTensor], after: Any, **params: Any
) -> Token[None]:
    members = sorted({tensor.worker for pair in (*moves, filled) for tensor in pair})
    ranks = {worker: rank for rank, worker in enumerate(members)}
    parts: list[list[tuple[DenseTensor, int]]] = [[] for _ in members]
    sends: list[list[tuple[int, int, int]]] = [[] for _ in members]
    receives: list[list[tuple[int, int, int]]] = [[] for _ in members]
    traffic: Counter[int] = Counter()
    # The first operand in a new buffer decides whether that is zeroed.
    for tensor in filled:
        parts[ranks[tensor.worker]].append((tensor, WRITE))
    for number, (dst, src) in enumerate(moves):
        to, source, nbytes = ranks[dst.worker], ranks[src.worker], src._layout.nbytes
        parts[source].append((src, READ))
        if nbytes:
            sends[source].append((to, len(parts[source]) - 1, number))
            receives[to].append((source, len(parts[to]), number))
        parts[to].append((dst, WRITE))
        if to != source:
            traffic[source] += nbytes
            traffic[~to] += nbytes
    own = [{"sends": tuple(out), "receives": tuple(into)} for out, into in zip(sends, receives, strict=True)]
    return _submit(driver, site, "exchange", parts, max(traffic.values(), default=0), after, own, **params)


# Submitting


def _submit(
    driver: Driver,
    site: str,
    pattern: str,
    parts: Sequence[Uses],
    nbytes: int,
    after: Any,
    own: Sequence[dict[str, Any]] = (),
    **params: Any,
) -> Token[None]:
    """`params` are for all parts, and `own` has further ones for each."""
    handles = [[tensor for tensor, _ in part] for part in parts]
    members, small = tuple(row[0].worker for row in handles), nbytes <= SMALL_BYTES
    near = not small and nbytes <= NEAR_BYTES and driver.crew.share_a_node(members)
    # Small data is sent unasked, so it counts as work in flight.
    weight = 1 + small * nbytes // BYTES_A_UNIT
    signatures = _signatures(
        op_of(site),
        tuple(tuple((tensor._layout, access) for tensor, access in part) for part in parts),
        tuple(map(checks.aliases, handles)),
        (("pattern", pattern), ("members", members), ("small", small), ("near", near), *params.items()),
        tuple(tuple(each.items()) for each in own),
    )
    writes = [[tensor for tensor, access in part if access & WRITE] for part in parts]
    metered = params.get("metered", False)
    return submit(driver, site, list(map(Part, signatures, handles, writes)), after, weight, metered=metered)


@functools.lru_cache(checks.CHECKED // 8)
def _signatures(
    name: str,
    operands: tuple[tuple[tuple[Layout, int], ...], ...],
    aliases: tuple[tuple[int, ...], ...],
    params: tuple[tuple[str, Any], ...],
    own: tuple[tuple[tuple[str, Any], ...], ...],
) -> list[bytes]:
    signatures = []
    for rank, part in enumerate(operands):
        for layout, access in part:
            if access & WRITE:
                checks.require_writable(name, "a tensor that it writes", layout)
        rows = [("tensor", access, layout) for layout, access in part]
        given = dict((*params, *(own[rank] if own else ())))
        signatures.append(checks.signature("collective", rows, aliases[rank], rank=rank, **given))
    return signatures


# Checks


def _listed(name: str, role: str, given: Any) -> list[Any]:
    if not isinstance(given, list | tuple) or not given:
        got = "none" if isinstance(given, list | tuple) else type(given).__name__
        raise UsageError(f"{name}: {role} must be a list with an entry for each worker involved, got {got}")
    return list(given)


def _one_a_worker(name: str, role: str, given: Any) -> list[DenseTensor]:
    tensors = [checks.tensor(name, f"each of {role}", each) for each in _listed(name, role, given)]
    workers = [tensor.worker for tensor in tensors]
    if len(set(workers)) < len(workers):
        raise UsageError(
            f"{name}: {role} must each be on a worker of their own, got workers {workers}. "
            "Copy one with .to(worker)"
        )
    return tensors


def _require_as_many(name: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    if len(outputs) != len(inputs):
        raise UsageError(f"{name}: needs an output for each input, got {len(outputs)} for {len(inputs)}")


def _paired(name: str, outputs: Any, inputs: Any) -> tuple[list[DenseTensor], list[DenseTensor], list[Uses]]:
    outputs, inputs = _one_a_worker(name, "outputs", outputs), _one_a_worker(name, "inputs", inputs)
    _require_as_many(name, outputs, inputs)
    for at, (dst, src) in enumerate(zip(outputs, inputs, strict=True)):
        if dst.worker != src.worker:
            raise UsageError(
                f"{name}: outputs[{at}] is on worker {dst.worker} and inputs[{at}] on worker {src.worker}. "
                "List both in the same order of workers"
            )
    return outputs, inputs, [[(src, READ), (dst, WRITE)] for dst, src in zip(outputs, inputs, strict=True)]


def _require_match(name: str, role: str, tensor: DenseTensor, other_role: str, other: DenseTensor) -> None:
    if tensor._layout[:2] != other._layout[:2]:
        raise UsageError(
            f"{name}: {role} is {tensor.dtype} {tensor.shape} and {other_role} is {other.dtype} "
            f"{other.shape}; they must agree, as a collective neither casts nor broadcasts"
        )


def _alike(name: str, role: str, tensors: Sequence[DenseTensor]) -> Layout:
    for at, tensor in enumerate(tensors):
        _require_match(name, f"{role}[{at}]", tensor, f"{role}[0]", tensors[0])
    return tensors[0]._layout


def _cuts(
    name: str, role: str, pieces: Sequence[DenseTensor], whole_role: str, whole: Layout, axis: Any
) -> tuple[int, Shape]:
    """The axis, and the pieces' extents along it."""
    axis = axis_of(name, axis, whole.shape)

    def rest(layout: Layout) -> tuple[object, ...]:
        return layout.dtype, len(layout.shape), layout.shape[:axis], layout.shape[axis + 1 :]

    if all(rest(piece._layout) == rest(whole) for piece in pieces):
        extents = tuple(piece.shape[axis] for piece in pieces)
        if sum(extents) == whole.shape[axis]:
            return axis, extents
    got = ", ".join(f"{piece.dtype} {piece.shape}" for piece in pieces)
    raise UsageError(
        f"{name}: the {role}, joined along axis {axis}, must make one of the {whole_role}, "
        f"{whole.dtype} {whole.shape}; got {got:.400}"
    )


def _reduction(name: str, op: Any, layout: Layout) -> str:
    if not isinstance(op, str) or op not in COMBINERS:
        raise UsageError(f"{name}: op must be one of {', '.join(COMBINERS)}, got {op!r:.80}")
    if op in ("any", "all") and layout.dtype != "bool":
        raise UsageError(f"{name}: {op!r} takes bool tensors, got {layout.dtype}. Compare them with 0 first")
    return op


def _slots(name: str, role: str, given: Any, count: int) -> list[DenseTensor]:
    """One worker's tensor for each member."""
    if isinstance(given, DenseTensor):
        if not given.shape or given.shape[0] % count:
            raise UsageError(
                f"{name}: {role} has shape {given.shape}, whose first axis does not split evenly in {count}. "
                "Pass a list of views"
            )
        rows = given.shape[0] // count
        return [given[at * rows : (at + 1) * rows] for at in range(count)]
    tensors = [checks.tensor(name, f"each of {role}", each) for each in _listed(name, role, given)]
    workers = [tensor.worker for tensor in tensors]
    if workers != workers[:1] * count:
        raise UsageError(
            f"{name}: {role} must be {count} tensors on one worker, got them on workers {workers}"
        )
    return tensors
