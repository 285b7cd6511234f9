"""Writes down the plan of one op: local kernels, collectives and temporaries."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tensorrelay._client.queue import BYTES_A_UNIT
from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.basics import Copy, Map
from tensorrelay._ir.instruction import Form, Instruction, Plan
from tensorrelay._ir.placement import PerWorker, Placement, volume, within
from tensorrelay._ir.primitive import Kernel, Primitive, Rounding, Use
from tensorrelay._ir.program import Arg, Expr, Ref
from tensorrelay._ir.spec import Spec
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay._passes.reshard.tiles import Tiling
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature, Windows

SMALL_BYTES = 1 << 20
"""Up to here the time of a collective is in the hops rather than the bytes, and a tree has the fewest."""
HOST_BYTES = 16 << 10
"""Up to here, data between GPUs rides on the hosts' messages that start a collective anyway."""
NEAR_BYTES = 8 << 30
"""Beyond this, chunks cut for shared memory would be too many to plan."""

Ranks = Mapping[int, tuple[Sequence[Use], Mapping[str, Any]]]
"""For each member of a collective, its operands and its own params."""
Scalars = Sequence[Any] | None
"""Constants, `PerWorker`s and `Arg`s, or None for the op's own scalars."""


class Machine(NamedTuple):
    """What a plan may depend on of one worker."""

    device: str
    node: str
    numerics: str | None
    """Equal for two workers that round every op alike. None while a replacement starts."""


class Composite(Primitive):
    """A primitive that a rule alone does not distribute well, and that says itself how to."""

    has_kernel: ClassVar[bool] = True
    """Whether `lower` does the whole op where all operands are on one worker."""

    def distribute(self, plan: "Builder", inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        raise NotImplementedError


class Local(Composite):
    """Each worker that holds the last operand runs it on its own parts, and nothing moves."""

    def distribute(self, plan: "Builder", inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, *inputs, *outputs, scalars=None)


class Builder:
    def __init__(
        self,
        op: str,
        machines: Sequence[Machine],
        replacement: Callable[[str, str, str, str], Mapping[str, Any]],
        aliases: Sequence[int | PerWorker[int]],
    ) -> None:
        """`aliases` numbers the buffers of the operands that were given. `replacement` takes a
        `Kernel.builtin` and a device, and gives the params of the user's kernel, if there is one."""
        self.op = op
        self.machines = machines
        self._replacement = replacement
        self._aliases = aliases
        self._results: list[Spec] = []
        self._temporaries: list[int] = []
        self._instructions: list[Instruction] = []
        self._reads: set[int] = set()
        """The slots whose values from before the op are read."""
        self._writes: set[int] = set()
        self._gathered = self._lookups = 0
        self._shifts: dict[int, Arg] = {}
        self._own: Scalars = None

    def shift(self, slots: Sequence[int], scalars: int) -> None:
        """These operands are windows, whose shifts follow so many scalars of the op's own."""
        self._shifts = {slot: Arg(at) for at, slot in enumerate(slots, scalars)}
        self._own = [*map(Arg, range(scalars))]

    def result(self, spec: Spec) -> Ref:
        """A new tensor of the op's. These come before any temporary."""
        self._results.append(spec)
        return Ref(len(self._aliases) + len(self._results) - 1, spec)

    def temporary(self, spec: Spec) -> Ref:
        self._temporaries.append(spec.mask)
        return Ref(len(self._aliases) + len(self._results) + len(self._temporaries) - 1, spec)

    def new(self, dtype: str, shape: Shape, placement: Placement) -> Ref:
        return self.temporary(Spec.fresh(dtype, shape, placement))

    def alias(self, slot: int, worker: int) -> Hashable:
        """Equal for two slots that are one buffer on that worker."""
        if not 0 <= slot < len(self._aliases):
            return ("own", slot)
        number = self._aliases[slot]
        return number[worker] if isinstance(number, PerWorker) else number

    # Computing

    def apply(self, primitive: Primitive, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        """The op itself, with its own scalars."""
        refs = (*inputs, *outputs)
        if len(self.machines) > 1 and not primitive.copies:
            for result in self._results:
                self.note_gathered(strategy.piled([ref.spec for ref in inputs], result))
        is_composite = isinstance(primitive, Composite)
        on_one_worker = len({worker for ref in refs for worker in ref.spec.layouts}) == 1
        if on_one_worker and (not is_composite or primitive.has_kernel):  # type: ignore[attr-defined]
            self.local(primitive, *refs, scalars=None)
        elif isinstance(primitive, Composite):
            primitive.distribute(self, inputs, outputs)
        else:
            self.by_rule(primitive, inputs, outputs, None)

    def local(
        self, primitive: Primitive, *refs: Ref, scalars: Scalars = (), workers: Iterable[int] | None = None
    ) -> None:
        """Runs it on each worker's own parts: by default, on the workers of the last operand."""
        kernels = {
            worker: primitive.lower(worker, *(Region(slot, spec.layouts[worker]) for slot, spec in refs))
            for worker in (refs[-1].spec.layouts if workers is None else workers)
        }
        if kernels:
            slots = tuple(region.slot for *_, region in next(iter(kernels.values())).uses)
            self._add(kernels, slots, scalars, 1)

    def by_rule(
        self, primitive: Primitive, inputs: Sequence[Ref], outputs: Sequence[Ref], scalars: Scalars = ()
    ) -> None:
        """Computes each part of the outputs where it lies, and fetches what that needs of the inputs."""
        specs, out = [ref.spec for ref in inputs], outputs[0].spec
        rule = primitive.rule(specs, out.shape)
        assert out.placement.axis not in rule.whole
        wanted = [strategy.projected(out.placement, axes) for axes in rule.inputs]
        views = [*filter(None, map(strategy.local_view, specs, wanted))]
        gathered = 0 if primitive.copies else strategy.gathered(specs, rule, out.placement)
        if len(views) == len(inputs):
            self.local(primitive, *map(Ref.viewed, inputs, views), *outputs, scalars=scalars)
        elif _only_moves(primitive, specs, out):
            self.move(outputs[0], [(out, inputs[0])])
        else:
            tiling = Tiling(primitive, inputs, outputs, rule, self.alias)
            self.exchange(tiling.exchange, scalars)
            gathered = 0 if primitive.streams and tiling.count > 1 else gathered
        self.note_gathered(gathered)
        for output in outputs:
            self.agree(output, primitive.rounding(output.spec))

    def map(self, values: Expr, output: Ref) -> Ref:
        program, inputs, scalars = values.flattened()
        self.by_rule(Map(program), inputs, [output], scalars)
        return output

    def agree(self, result: Ref, rounding: Rounding) -> None:
        """If the copies of a replicated result could differ in their last bits, all take the first's."""
        spec = result.spec
        machines = [self.machines[worker] for worker in spec.layouts]
        if (
            rounding is Rounding.EXACT
            or spec.placement.axis is not None
            or len(machines) == 1
            or not spec.size
        ):
            return
        if len({each.numerics for each in machines}) > 1 or (
            rounding is Rounding.BY_RUN and machines[0].device == "cuda"
        ):
            self.broadcast(result, spec.placement.workers[0])

    # Moving

    def note_gathered(self, nbytes: int) -> None:
        """A worker gets a tensor of this size whole, which the user did not ask for."""
        self._gathered = max(self._gathered, nbytes)

    def aligned(self, ref: Ref, placement: Placement) -> Ref:
        """The tensor in that placement: a view if nothing has to move, and otherwise a copy."""
        if (view := strategy.local_view(ref.spec, placement)) is not None:
            return ref.viewed(view)
        return self.copied(ref, placement)

    def copied(self, ref: Ref, placement: Placement) -> Ref:
        if placement.axis is None and strategy.missing(ref.spec, placement):
            self.note_gathered(ref.spec.nbytes)
        copy = self.new(ref.spec.dtype, ref.spec.shape, placement)
        self.by_rule(Copy(), [ref], [copy])
        return copy

    def apart(self, ref: Ref, written: Ref) -> Ref:
        """The tensor, or a copy of it if it shares a buffer with one that is written while it is read."""
        workers = ref.spec.layouts.keys() & written.spec.layouts.keys()
        if any(self.alias(ref.slot, worker) == self.alias(written.slot, worker) for worker in workers):
            return self.copied(ref, ref.spec.placement)
        return ref

    def move(self, output: Ref, parts: Sequence[tuple[Spec, Ref]]) -> None:
        """Copies each tensor to its view of the output. The views make up the whole output."""
        spec, (_, src) = output.spec, parts[0]
        if spec.placement.axis is None and len(spec.layouts) > 1 and len(parts) == 1 and spec.size:
            if src.spec.placement.axis is not None and src.spec.mask == spec.mask:
                self.all_gather(output, src)
                return
            if spec.nbytes > SMALL_BYTES:  # A ring spares the source from sending it to each.
                root = next(
                    (worker for worker in spec.layouts if worker in src.spec.layouts),
                    spec.placement.workers[0],
                )
                first = output.viewed(spec.shard(root))
                self.move(first, [(first.spec, src)])
                self.broadcast(output, root)
                return
        exchange = Exchange([src for _, src in parts], [output])
        for view, (slot, source) in parts:
            for worker, box in view.boxes.items():
                for part, owner, layout in source.pieces(box, worker) if volume(box) else ():
                    dst = Region(output.slot, view.layouts[worker].cut(within(part, box)))
                    exchange.move(owner, Region(slot, layout), worker, dst)
        self.exchange(exchange)

    def exchange(self, exchange: Exchange, scalars: Scalars = (), **params: Any) -> None:
        small = exchange.traffic <= SMALL_BYTES and exchange.round_count <= 1
        self.collective(
            "exchange", exchange.ranks(self._signed), exchange.traffic, scalars, small=small, **params
        )

    def all_reduce(self, terms: Ref, op: str, **params: Any) -> Ref:
        """In place. Gives the same buffer, as a replicated tensor."""
        spec = terms.spec
        if len(spec.layouts) > 1 and spec.size:
            ranks: Ranks = {worker: ([part_of(terms, worker, READ | WRITE)], {}) for worker in spec.layouts}
            self.collective("all_reduce", ranks, spec.nbytes, op=op, **params)
            self.note_gathered(spec.nbytes)
        return terms.viewed(Spec.of(Placement.replicated(spec.layouts), spec.layouts.values()))

    def broadcast(self, copies: Ref, root: int) -> None:
        workers = copies.spec.placement.workers
        ranks: Ranks = {
            worker: ([part_of(copies, worker, READ if worker == root else WRITE)], {}) for worker in workers
        }
        self.collective("broadcast", ranks, copies.spec.nbytes, root=workers.index(root))

    def all_gather(self, output: Ref, src: Ref) -> None:
        placement = src.spec.placement
        ranks: Ranks = {
            worker: ([part_of(src, worker, READ), part_of(output, worker, WRITE)], {})
            for worker in placement.workers
        }
        self.collective(
            "all_gather", ranks, output.spec.nbytes, axis=placement.axis, extents=placement.lengths
        )

    def collective(
        self,
        pattern: str,
        ranks: Ranks,
        nbytes: int,
        scalars: Scalars = (),
        **params: Any,
    ) -> None:
        """`nbytes` is about what a member sends."""
        small = params.setdefault("small", nbytes <= SMALL_BYTES)
        machines = [self.machines[worker] for worker in ranks]
        on_gpus = len(ranks) > 1 and all(machine.device == "cuda" for machine in machines)
        direct = on_gpus and nbytes > HOST_BYTES
        near = not (small or on_gpus) and nbytes <= NEAR_BYTES and len({each.node for each in machines}) == 1
        params |= {"pattern": pattern, "members": tuple(ranks), "near": near, "direct": direct}
        slots = tuple(dict.fromkeys(region.slot for uses, _ in ranks.values() for *_, region in uses))
        position = {slot: at for at, slot in enumerate(slots)}
        kernels = {
            worker: Kernel(
                "collective",
                uses,
                {**params, **own, "rank": rank, "buffers": [position[region.slot] for *_, region in uses]},
            )
            for rank, (worker, (uses, own)) in enumerate(ranks.items())
        }
        # Small data is sent unasked, so it counts as work in flight.
        self._add(kernels, slots, scalars, 1 + small * nbytes // BYTES_A_UNIT)

    # The plan

    def _signed(self, worker: int, kernel: Kernel) -> Signature:
        buffers, operands = [self.alias(region.slot, worker) for *_, region in kernel.uses], []
        for (role, access, (_, layout)), buffer in zip(kernel.uses, buffers, strict=True):
            if access & WRITE:
                layouts.require_writable(
                    self.op, "a tensor that it writes" if role == "tensor" else role, layout
                )
            operands.append(Operand(role, access, buffers.index(buffer), layout))
        params = kernel.params
        if kernel.builtin is not None:
            params = params | dict(self._replacement(*kernel.builtin, self.machines[worker].device))
            self._lookups = 1
        return Signature(kernel.kind, tuple(operands), params)

    def _add(
        self, kernels: Mapping[int, Kernel], slots: tuple[int, ...], scalars: Scalars, weight: int
    ) -> None:
        scalars = self._own if scalars is None else scalars
        if windows := [slot for slot in dict.fromkeys(slots) if slot in self._shifts]:
            scalars = (*(scalars or ()), *(self._shifts[slot] for slot in windows))
            kernels = {worker: _shifted(kernel, windows) for worker, kernel in kernels.items()}
        form = Form(
            {worker: self._signed(worker, kernel) for worker, kernel in kernels.items()}, len(slots), weight
        )
        uses = [(region.slot, access) for kernel in kernels.values() for _, access, region in kernel.uses]
        self._reads.update(slot for slot, access in uses if access & READ and slot not in self._writes)
        self._writes.update(slot for slot, access in uses if access & WRITE)
        if scalars is not None and any(type(each) is PerWorker for each in scalars):
            scalars = PerWorker(  # type: ignore[assignment]
                {
                    worker: tuple(each[worker] if type(each) is PerWorker else each for each in scalars)
                    for worker in kernels
                }
            )
        elif scalars is not None:
            scalars = tuple(scalars)
        self._instructions.append(Instruction(form, slots, scalars))

    def finish(self) -> Plan:
        given, lasting = len(self._aliases), len(self._aliases) + len(self._results)
        last_use = {
            slot: at for at, each in enumerate(self._instructions) for slot in each.slots if slot >= lasting
        }
        instructions = []
        for at, each in enumerate(self._instructions):
            # `after=` holds whatever writes an output, and the first, so that its failure counts once.
            is_held = not at or min((each.slots[slot] for slot, _ in each.form.writes), default=0) < lasting
            frees = tuple(slot for slot, last in last_use.items() if last == at)
            instructions.append(each._replace(is_held=is_held, frees=frees))
        reads, writes = (
            sorted(slot for slot in slots if slot < given) for slots in (self._reads, self._writes)
        )
        return Plan(
            instructions,
            self._results,
            self._temporaries,
            reads,
            writes,
            self._gathered,
            self._lookups,
            {},
            bool(self._shifts),
        )


def part_of(ref: Ref, worker: int, access: int) -> Use:
    """A worker's part of a tensor, as an operand of a collective."""
    return "tensor", access, Region(ref.slot, ref.spec.layouts[worker])


def _shifted(kernel: Kernel, windows: Sequence[int]) -> Kernel:
    slots = [region.slot for *_, region in kernel.uses]
    pairs = [(at, windows.index(slot)) for at, slot in enumerate(slots) if slot in windows]
    return kernel._replace(params=kernel.params | {"windows": Windows(len(windows), pairs)})


def _only_moves(primitive: Primitive, inputs: Sequence[Spec], output: Spec) -> bool:
    if isinstance(primitive, Map) and len(primitive.program) == 1:
        loop, source = primitive.program[0][0], inputs[0]
        return (
            loop.op == "astype"
            and source.dtype == loop.dtype == output.dtype
            and source.shape == output.shape
        )
    return isinstance(primitive, Copy)
