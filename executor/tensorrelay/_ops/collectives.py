"""The collectives that users call themselves, on a dense tensor of each worker."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir import views
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ops import checks
from tensorrelay._ops.bind import issue
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes import replicas
from tensorrelay._passes.reshard.builder import Builder, Composite, part_of
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.collective import COMBINERS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class Collective(Composite):
    """A rank for each output, which may have an input too. `protocol/collective.py` lists the params."""

    copies = True
    has_kernel = False
    pattern: str
    params: tuple[tuple[str, Any], ...]

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        params, ranks = dict(self.params), {}
        for rank, output in enumerate(outputs):
            (worker,) = output.spec.layouts
            access = READ if rank == params.get("root") else WRITE | READ * (self.pattern == "all_reduce")
            uses = [part_of(each, worker, READ) for each in inputs[rank : rank + 1]]
            ranks[worker] = [*uses, part_of(output, worker, access)], dict[str, Any]()
        plan.collective(self.pattern, ranks, max(ref.spec.nbytes for ref in (*inputs, *outputs)), **params)


class AllToAll(Composite):
    """Each worker has one operand that is cut along its first axis, or one for each worker."""

    copies = True
    has_kernel = False
    count: int

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        exchange, targets = Exchange(inputs, outputs), self._pieces(outputs)
        for at, (source, row) in enumerate(self._pieces(inputs).items()):
            for src, (target, column) in zip(row, targets.items(), strict=True):
                if src.layout.size:
                    exchange.move(source, src, target, column[at])
        plan.exchange(exchange)

    def _pieces(self, refs: Sequence[Ref]) -> dict[int, list[Region]]:
        rows: dict[int, list[Region]] = {}
        for slot, spec in refs:
            rows.setdefault(spec.placement.workers[0], []).append(Region(slot, spec.view))
        return {
            worker: row
            if len(row) == self.count
            else row[0].split(0, [row[0].layout.shape[0] // self.count] * self.count)
            for worker, row in rows.items()
        }


def all_reduce(stream: Stream, site: str, tensors: Any, op: Any, after: Any) -> Token[None]:
    def check(name: str) -> dict[str, Any]:
        return {"op": _reduction(name, op, _alike(name, "tensors", _one_a_worker(name, "tensors", tensors)))}

    return _equalising(stream, site, _checked(site, check, (op,), tensors), (), tensors, after)


def broadcast(stream: Stream, site: str, tensors: Any, root: Any, after: Any) -> Token[None]:
    def check(name: str) -> dict[str, Any]:
        _alike(name, "tensors", _one_a_worker(name, "tensors", tensors))
        if not 0 <= (at := checks.integer(name, "root", root)) < len(tensors):
            raise UsageError(
                f"{name}: root is a position in the list, from 0 to {len(tensors) - 1}, got {at}"
            )
        return {"root": at}

    return _equalising(stream, site, _checked(site, check, (root,), tensors), (), tensors, after, root)


def all_gather(stream: Stream, site: str, outputs: Any, inputs: Any, axis: Any, after: Any) -> Token[None]:
    def check(name: str) -> dict[str, Any]:
        _paired(name, outputs, inputs)
        at, extents = _cuts(name, "inputs", inputs, "outputs", _alike(name, "outputs", outputs), axis)
        return {"axis": at, "extents": extents}

    return _equalising(stream, site, _checked(site, check, (axis,), outputs, inputs), inputs, outputs, after)


def _equalising(
    stream: Stream,
    site: str,
    primitive: Collective,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    after: Any,
    root: int | None = None,
) -> Token[None]:
    """A collective that leaves its outputs equal."""
    with stream.lock:
        token = issue(stream, site, primitive, (*inputs, *outputs), len(outputs), (), after)
        if outputs[0]._buffer.on(outputs[0]._worker).replicas:
            if root is not None:
                for tensor in outputs:
                    replicas.copied(stream, site, outputs[root]._value, tensor._value)
            replicas.overwritten(stream, replicas.views(*(tensor._value for tensor in outputs)))
    return token


def reduce_scatter(
    stream: Stream, site: str, outputs: Any, inputs: Any, op: Any, axis: Any, after: Any
) -> Token[None]:
    def check(name: str) -> dict[str, Any]:
        _paired(name, outputs, inputs)
        at, extents = _cuts(name, "outputs", outputs, "inputs", whole := _alike(name, "inputs", inputs), axis)
        return {"op": _reduction(name, op, whole), "axis": at, "extents": extents}

    primitive = _checked(site, check, (op, axis), outputs, inputs)
    return issue(stream, site, primitive, (*inputs, *outputs), len(outputs), (), after)


_passed: dict[tuple[Any, ...], Collective] = {}


def _checked(
    site: str, check: Callable[[str], dict[str, Any]], options: tuple[Any, ...], *lists: Any
) -> Collective:
    """`check` gives the params. It looks only at the options and the specs, so a loop needs it once."""
    key: list[Any] = [site, *options]
    is_usual = all(type(option) in (str, int) for option in options)
    for each in lists:
        is_usual = is_usual and type(each) in (list, tuple)
        key += [x._spec if isinstance(x, Tensor) else None for x in (*each, None)] if is_usual else ()
    if is_usual and (known := _passed.get((*key,))):
        return known
    primitive = Collective(op_of(site), tuple(check(op_of(site)).items()))
    if len(_passed) >= CACHED:
        _passed.clear()
    if is_usual:
        _passed[(*key,)] = primitive
    return primitive


def all_to_all(stream: Stream, site: str, outputs: Any, inputs: Any, after: Any) -> Token[None]:
    name = op_of(site)
    outputs, inputs = _listed(name, "outputs", outputs), _listed(name, "inputs", inputs)
    _require_as_many(name, outputs, inputs)
    count = len(inputs)
    dsts = [_entry(name, f"outputs[{at}]", each, count) for at, each in enumerate(outputs)]
    srcs = [_entry(name, f"inputs[{at}]", each, count) for at, each in enumerate(inputs)]
    _paired(name, [row[0] for row in dsts], [row[0] for row in srcs])
    columns = [_piece_specs(row, count) for row in dsts]
    for i, row in enumerate(srcs):
        for j, src in enumerate(_piece_specs(row, count)):
            _require_match(name, f"outputs[{j}][{i}]", columns[j][i], f"inputs[{i}][{j}]", src)
    reads, writes = ([tensor for row in rows for tensor in row] for rows in (srcs, dsts))
    return issue(stream, site, AllToAll(count), (*reads, *writes), len(writes), (), after)


def _piece_specs(entry: Sequence[Tensor], count: int) -> list[Spec]:
    if len(entry) == count:
        return [tensor._spec for tensor in entry]
    return [views.along(entry[0]._spec, 0, 0, entry[0].shape[0] // count)] * count


# Checks


def _listed(name: str, role: str, given: Any) -> list[Any]:
    if not isinstance(given, list | tuple) or not given:
        got = "none" if isinstance(given, list | tuple) else type(given).__name__
        raise UsageError(f"{name}: {role} must be a list with an entry for each worker involved, got {got}")
    return list(given)


def _one_a_worker(name: str, role: str, given: Any) -> list[Tensor]:
    tensors = [checks.dense(name, f"each of {role}", each) for each in _listed(name, role, given)]
    workers = [tensor._worker for tensor in tensors]
    if len(set(workers)) < len(workers):
        raise UsageError(
            f"{name}: {role} must each be on a worker of their own, got workers {workers}. "
            "Copy one with .to(worker)"
        )
    return tensors


def _require_as_many(name: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    if len(outputs) != len(inputs):
        raise UsageError(f"{name}: needs an output for each input, got {len(outputs)} for {len(inputs)}")


def _paired(name: str, outputs: Any, inputs: Any) -> tuple[list[Tensor], list[Tensor]]:
    outputs, inputs = _one_a_worker(name, "outputs", outputs), _one_a_worker(name, "inputs", inputs)
    _require_as_many(name, outputs, inputs)
    for at, (dst, src) in enumerate(zip(outputs, inputs, strict=True)):
        if dst._worker != src._worker:
            raise UsageError(
                f"{name}: outputs[{at}] is on worker {dst._worker} and inputs[{at}] on worker {src._worker}. "
                "List both in the same order of workers"
            )
    return outputs, inputs


def _require_match(name: str, role: str, spec: Spec, other_role: str, other: Spec) -> None:
    if spec.view[:2] != other.view[:2]:
        raise UsageError(
            f"{name}: {role} is {spec.dtype} {spec.shape} and {other_role} is {other.dtype} "
            f"{other.shape}; they must agree, as a collective neither casts nor broadcasts"
        )


def _alike(name: str, role: str, tensors: Sequence[Tensor]) -> Spec:
    for at, tensor in enumerate(tensors):
        _require_match(name, f"{role}[{at}]", tensor._spec, f"{role}[0]", tensors[0]._spec)
    return tensors[0]._spec


def _cuts(
    name: str, role: str, pieces: Sequence[Tensor], whole_role: str, whole: Spec, axis: Any
) -> tuple[int, Shape]:
    """The axis, and the pieces' extents along it."""
    axis = checks.axis(name, axis, whole.shape)

    def rest(spec: Spec) -> tuple[object, ...]:
        return spec.dtype, len(spec.shape), spec.shape[:axis], spec.shape[axis + 1 :]

    if all(rest(piece._spec) == rest(whole) for piece in pieces):
        extents = tuple(piece.shape[axis] for piece in pieces)
        if sum(extents) == whole.shape[axis]:
            return axis, extents
    got = ", ".join(f"{piece.dtype} {piece.shape}" for piece in pieces)
    raise UsageError(
        f"{name}: the {role}, joined along axis {axis}, must make one of the {whole_role}, "
        f"{whole.dtype} {whole.shape}; got {got:.400}"
    )


def _reduction(name: str, op: Any, spec: Spec) -> str:
    if not isinstance(op, str) or op not in COMBINERS:
        raise UsageError(f"{name}: op must be one of {', '.join(COMBINERS)}, got {op!r:.80}")
    if op in ("any", "all") and spec.dtype != "bool":
        raise UsageError(f"{name}: {op!r} takes bool tensors, got {spec.dtype}. Compare them with 0 first")
    return op


def _entry(name: str, role: str, given: Any, count: int) -> list[Tensor]:
    """One worker's tensor for each member, or one for all."""
    if isinstance(given, Tensor):
        checks.dense(name, role, given)
        if not given.shape or given.shape[0] % count:
            raise UsageError(
                f"{name}: {role} has shape {given.shape}, whose first axis does not split evenly in {count}. "
                "Pass a list of views"
            )
        return [given]
    tensors = [checks.dense(name, f"each of {role}", each) for each in _listed(name, role, given)]
    workers = [tensor._worker for tensor in tensors]
    if workers != workers[:1] * count:
        raise UsageError(
            f"{name}: {role} must be {count} tensors on one worker, got them on workers {workers}"
        )
    return tensors
