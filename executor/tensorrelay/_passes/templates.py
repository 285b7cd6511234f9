"""Works out once what a run of calls comes to: its instructions, and the results that it leaves pending.

The calls go through a fusion pass of their own, on stand-ins for their buffers and scalars. So a template
holds exactly the kernels that the calls would have launched one by one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorrelay._client.token import Token
from tensorrelay._ir.instruction import Free, Plan, Series, Step
from tensorrelay._ir.program import Arg, Loop
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.windows import Window
from tensorrelay._passes.buffers import Buffer, Node
from tensorrelay._passes.calls import Call
from tensorrelay._passes.dispatch import resolved
from tensorrelay._passes.fusion import Fusion, Staged

LONG_KERNEL = 8
"""In ops."""


class Pending(NamedTuple):
    """A `Node`, with positions in place of its buffers and scalars. A window is its kin and a position."""

    site: str
    loop: Loop
    sources: tuple[tuple[int | None, Any], ...]
    output: int
    spec: Spec
    size: int
    inputs: int

    def node(self, buffers: Sequence[Buffer], scalars: Sequence[Any]) -> Node:
        sources = [
            (None, scalars[item]) if at is None else (buffers[at], placed(item, scalars))
            for at, item in self.sources
        ]
        node = Node(self.site, self.loop, sources, buffers[self.output], self.spec, None)
        node.size, node.inputs = self.size, self.inputs
        return node


class Family(NamedTuple):
    """How the buffers of a run are related, if some have parts."""

    parts: tuple[tuple[int, tuple[int, ...]], ...]
    """Each of those, and its parts."""
    ids: tuple[int, ...]
    """Of all buffers, renumbered. A part may share one with its whole, and 0 stays 0."""


class Outline(NamedTuple):
    """All that a template depends on. Buffers are numbered in the order of their first use."""

    calls: tuple[Any, ...]
    """Each `Call`, then how many buffers had lost their last handle when it came."""
    uses: tuple[int, ...]
    """The buffers of each call in turn."""
    deaths: tuple[int | None, ...]
    """The buffers that lost their last handle, in order. None is one that the template does not free."""
    pending: tuple[tuple[Any, ...], ...]
    """The fields of each `Pending` from before the calls."""
    unheld: tuple[int, ...]
    """The buffers that only those keep alive."""
    masks: tuple[int, ...]
    family: Family | None
    is_followed: bool
    """Whether another op comes next, which launches what is staged."""
    comes_round: bool
    """Whether that op begins a loop's next iteration, after a run of full length."""


class Template(NamedTuple):
    series: Series
    temporaries: int
    """How many further buffers it uses."""
    writes: Sequence[tuple[int, int, int]]
    """For each last write to a buffer that lives on: the buffer, the instruction and the mask."""
    promised: Sequence[int]
    """For each call that gives a token, its instruction."""
    ended: Sequence[int]
    """The positions of the earlier pending results that are pending no more."""
    added: Sequence[Pending]
    staged: tuple[Pending, Staged] | None
    dropped: Sequence[int]
    """The buffers that only pending results keep alive afterwards."""


class _StandIn(Buffer):
    __slots__ = ("place",)
    place: int


def _place(buffer: Any) -> int:
    return buffer.place  # type: ignore[no-any-return]


def _stand_ins(outline: Outline, sizes: Sequence[int]) -> list[Buffer]:
    parts, ids = outline.family or ((), range(1, len(sizes) + 1))
    buffers: list[Buffer] = []
    for at, fields in enumerate(zip(ids, outline.masks, sizes, strict=True)):
        buffer = _StandIn(*fields, (), None)
        buffer.place, buffer.handles = at, int(at not in outline.unheld)
        buffers.append(buffer)
    for whole, own in parts:
        buffers[whole].parts = {outline.masks[at].bit_length() - 1: buffers[at] for at in own}
    return buffers


class _Outlet:
    """Stands for the dispatcher, and writes down what it is given."""

    def __init__(self, buffers: int) -> None:
        self.entries: list[Step | Free] = []
        self.temporaries = 0
        self.writes: dict[int, list[tuple[int, int]]] = {}
        self.steps = 0
        self._buffers = buffers

    def run(
        self, site: str, plan: Plan, buffers: Sequence[Buffer], scalars: Any, tokens: list[Any], *_: Any
    ) -> None:
        first = self._buffers + self.temporaries
        places = [*map(_place, buffers), *range(first, first + len(plan.temporaries))]
        self.temporaries += len(plan.temporaries)
        for form, slots, own, _is_held, frees in plan.instructions:
            args = tuple(scalars) if own is None else resolved(own, scalars)
            self.entries.append(Step(site, form, tuple(places[slot] for slot in slots), args))
            self.entries += (Free(places[slot], plan.temporaries[slot - len(buffers)]) for slot in frees)
            for position, mask in form.writes:
                earlier = self.writes.get(place := places[slots[position]], [])
                self.writes[place] = [*(each for each in earlier if each[1] & ~mask), (self.steps, mask)]
            tokens.append(Token.__new__(Token))
            self.steps += 1

    def free(self, buffer: Buffer) -> None:
        self.entries.append(Free(_place(buffer), buffer.mask))


def compiled(outline: Outline, sizes: Sequence[int], like: Fusion) -> Template:
    """`sizes` has the bytes of each buffer."""
    buffers = _stand_ins(outline, sizes)
    calls: Sequence[Call] = outline.calls[::2]
    before = [Pending(*fields) for fields in outline.pending]
    count = sum(call.scalars for call in calls) + sum(
        not isinstance(item, Spec) for each in before for _, item in each.sources
    )
    scalars, outlet = [*map(Arg, range(count))], _Outlet(len(buffers))
    fusion = like.blank(outlet)
    earlier = [each.node(buffers, scalars) for each in before]
    fusion.replace((), earlier, None)
    fusion.lifetimes.recount(buffers[at] for at in outline.unheld if buffers[at].node is None)
    used = taken = dead = 0

    def bury(count: int) -> int:
        for at in outline.deaths[dead:count]:
            if at is not None:
                buffers[at].handles -= 1
                fusion.garbage.append(buffers[at])
        return count

    promised = []
    for call, deaths in zip(calls, outline.calls[1::2], strict=True):
        dead, own = bury(deaths), [buffers[at] for at in outline.uses[used : used + call.buffers]]
        if call.perform(fusion, own, scalars[taken : taken + call.scalars], None):
            promised.append(outlet.steps - 1)
        used, taken = used + call.buffers, taken + call.scalars
    bury(len(outline.deaths))
    fusion.collect_garbage()
    if outline.is_followed:
        fusion.unstage()
        # Left pending, results that a loop collects in a list would give each of its runs another outline.
        # So would a kernel that grows from one iteration to the next, by how far it has come.
        growing = fusion.pending.values() if outline.comes_round else ()
        fusion.launch_small([*earlier, *(node for node in growing if node.size >= LONG_KERNEL)])
        fusion.collect_garbage()
    after = [*map(_described, fusion.pending.values())]
    kept = {*before} & {*after}
    writes = [
        (at, *each)
        for at, buffer in enumerate(buffers)
        if not buffer.freed
        for each in outlet.writes.get(at, ())
    ]
    parts = {
        at: {worker: _place(part) for worker, part in buffer.parts.items()}
        for at, buffer in enumerate(buffers)
        if buffer.parts
    }
    return Template(
        Series(outlet.entries, count, parts),
        outlet.temporaries,
        sorted(writes, key=lambda write: write[1]),
        promised,
        [at for at, each in enumerate(before) if each not in kept],
        [each for each in after if each not in kept],
        None
        if fusion.staged is None
        else (_described(fusion.staged.node), replace(fusion.staged, output=_symbolic(fusion.staged.output))),
        [*map(_place, fusion.lifetimes.dropped)],
    )


def placed(spec: Any, scalars: Sequence[Any]) -> Spec:
    return Window(spec[0], scalars[spec[1]]) if type(spec) is tuple else spec


def _symbolic(spec: Spec) -> Any:
    return (spec.kin, spec.shift.position) if isinstance(spec, Window) else spec


def _described(node: Node) -> Pending:
    sources = tuple(
        (None, item.position) if each is None else (_place(each), _symbolic(item))
        for each, item in node.sources
    )
    return Pending(node.site, node.loop, sources, _place(node.output), node.spec, node.size, node.inputs)
