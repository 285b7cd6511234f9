"""Automatic replay: calls that have been seen before are only written down, and then sent a run at a time.

A run ends when its first call comes round again, when any other op or a wait needs the stream up to date, or
when the caller pauses. Its outline, in which buffers are renumbered, is the key of its template. So a loop
pays for fusion and planning once, however its names are rebound and its scalars change.

Everything here runs under the lock. Ctrl-C may stop it at any call, and a run is sent whole or stays as it
is.
"""

import itertools
import operator
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay._ir.spec import CACHED
from tensorrelay._passes import templates
from tensorrelay._passes.buffers import Buffer, Node
from tensorrelay._passes.calls import Call, Planned
from tensorrelay._passes.dispatch import Dispatcher
from tensorrelay._passes.fusion import Fusion, Staged
from tensorrelay._passes.templates import Family, Outline, Template

LEAST_CALLS = 192
"""A run takes several iterations of a shorter loop, which shares out the cost of sending it."""
MOST_CALLS = 1024
FEWEST_CALLS = 4
IDLE = 64
"""A run that finishes fewer calls costs more than it saves, so its first call opens none this many times."""
MOST_PENDING = 128
"""Pending results are part of an outline, so with more than this calls go one by one."""
KEPT_CALLS = 1 << 15
"""In all templates together."""
PAUSE_SECONDS = 0.001
LOOPING_SECONDS = 0.01
"""A run that stays open for the first is sent; or for the second, if the last one ended by coming round."""
CREDIT = 4096
"""Working out a template costs about as much as its calls would have. Each call that is replayed earns credit
for one that is not, up to this much. Once that is spent, REST times as many calls go one by one."""
REST = 32

_mask, _nbytes, _parts = map(operator.attrgetter, ("mask", "nbytes", "parts"))


@dataclass(slots=True)
class _Sending:
    """A run that has its template, so that what is left to do cannot fail, and can be done twice."""

    template: Template
    buffers: Sequence[Buffer]
    scalars: Sequence[Any]
    promised: dict[int, Token[Any]]
    deaths: int
    unrelated: list[Buffer]
    """The garbage among those deaths that takes no part."""
    dead_wholes: list[Buffer]
    """Those that do, but have parts. They are collected afterwards."""
    ended: list[Node]
    added: list[Node]
    staged: Staged | None
    tokens: list[Token[Any]]


class Replayer:
    def __init__(self, client: Client, fusion: Fusion, dispatcher: Dispatcher) -> None:
        self.calls: list[Any] = []
        """The open run, as in an `Outline`."""
        self.fusion = fusion
        """Behind the program by the open run."""
        self.promises = Promises(self, client)
        self.known: dict[tuple[Any, ...], Planned] = {}
        """Calls that have joined a run, by their site, primitive and operands."""
        self.most = 0
        """The length at which the open run ends. The end of a buffer that has parts makes it 0: a template
        cannot tell which of those go with it, and they should not wait long."""
        self._buffers: list[Buffer] = []
        self._scalars: list[Any] = []
        self._promised: list[Token[Any]] = []
        self._garbage = fusion.garbage
        self._client = client
        self._dispatcher = dispatcher
        self._templates: dict[tuple[Any, ...], Template] = {}
        self._kept = 0
        self._credit = CREDIT
        self._resting = 0
        self._runs = 0
        self._is_timing = self._is_looping = False
        self._anchor: Call | None = None
        """Where the loop's runs begin, while the open one has begun elsewhere, as after a pause."""
        self._sending: _Sending | None = None

    def takes(
        self, call: Call, buffers: Sequence[Buffer], scalars: Sequence[Any], tokens: Sequence[Token[Any]] = ()
    ) -> bool:
        """Writes down a call on ordinary buffers, with any token that it gives, if a run is open for it."""
        if not (calls := self.calls):
            return False
        if call is self._anchor or (call is calls[0] and len(calls) >= 2 * LEAST_CALLS):
            self.send(comes_round=len(calls) >= 2 * LEAST_CALLS)
            self._anchor, self._is_looping = call, True
            return False
        if call.warming or len(calls) >= self.most:
            self.send()
            return False
        calls += call, len(self._garbage)
        self._buffers += buffers
        self._scalars += scalars
        self._promised += tokens
        return True

    def opens(
        self, call: Call, buffers: Sequence[Buffer], scalars: Sequence[Any], tokens: Sequence[Token[Any]] = ()
    ) -> bool:
        """As `takes`, but may start a run. The executor must be open, with no capture.

        If it does not take the call, `fusion` is up to date.
        """
        if self.calls and self.takes(call, buffers, scalars, tokens):
            return True
        if self._sending:
            self.send()
        if call.warming or call.idle or self._resting:
            call.warming, call.idle = call.warming and call.warming - 1, call.idle and call.idle - 1
            self._resting = self._resting and self._resting - 1
            return False
        fusion, client = self.fusion, self._client
        # Where an op waits for an ObjectRef, fusion depends on which ops have ended.
        if (
            client.commands.is_congested
            or len(fusion.pending) > MOST_PENDING
            or any(client.table.outside.values())
        ):
            return False
        self.most = 2 * MOST_CALLS
        fusion.collect_garbage()
        fusion.unstage()
        for node in fusion.pending.values():
            for buffer, _ in (node.output, None), *node.sources:
                if buffer and buffer.is_special and (buffer.is_tracked or not buffer.handles):
                    return False
        if not self._is_timing:
            client.loop.wake()
        if call is self._anchor:
            self._anchor = None
        run = [call, len(self._garbage)], [*buffers], [*scalars], [*tokens]
        self.calls, self._buffers, self._scalars, self._promised = run
        return True

    def learn(self, key: tuple[Any, ...], call: Planned) -> None:
        if len(self.known) >= CACHED:
            self.known.clear()
        self.known[key] = call

    def forget(self) -> None:
        self._templates, self._kept, self.known = {}, 0, {}

    # Pauses

    def tend(self) -> None:
        """Between ops: gives back the memory of ended handles, and sends a run that is left open."""
        if not self.calls:
            self.send()
            self.fusion.collect_garbage()
        elif not self._is_timing:
            loop = self._client.loop
            seconds = LOOPING_SECONDS if self._is_looping else PAUSE_SECONDS
            loop.host.later(seconds, loop.locked(partial(self._look, self._runs, len(self.calls))))
            self._is_timing = True

    def _look(self, runs: int, length: int) -> None:
        self._is_timing = False
        if not self.calls or self._runs != runs:
            return
        anchor = self._anchor or self.calls[0]
        # A caller that is only slow may finish its iteration, as each other cut would need a new template.
        if len(self.calls) == length or self._anchor is not None:
            self.send(is_followed=False)
        self._anchor = anchor

    # Sending

    def send(self, *, is_followed: bool = True, comes_round: bool = False) -> None:
        """Brings the stream up to date. The flags are those of an `Outline`."""
        if self.calls:
            self._sending, self.calls = self._prepare(is_followed, comes_round), []
            self._anchor, self._is_looping = None, False
        if (sending := self._sending) is not None:
            try:
                self._finish(sending)
            except BaseException:
                self._finish(sending)
                raise

    def _prepare(self, is_followed: bool, comes_round: bool) -> _Sending:
        fusion, scalars = self.fusion, self._scalars
        places = dict(zip(dict.fromkeys(self._buffers), itertools.count()))
        nodes, pending, unheld = [*fusion.pending.values()], [], {}
        if nodes:
            scalars = scalars[:]
            for node in nodes:
                sources: list[tuple[int | None, Any]] = []
                for buffer, item in node.sources:
                    if buffer is None:
                        sources.append((None, len(scalars)))
                        scalars.append(item)
                        continue
                    if item.moving:
                        scalars.append(item.shift)
                        item = item.kin, len(scalars) - 1
                    sources.append((places.setdefault(buffer, len(places)), item))
                    if not (buffer.handles or buffer.parts):
                        unheld[buffer] = places[buffer]
                output = places.setdefault(node.output, len(places))
                pending.append((node.site, node.loop, (*sources,), output, node.spec, node.size, node.inputs))
        # Handles end at any time, so the garbage is read after them: one that has ended by now is in it.
        garbage, family, wholes = [*fusion.garbage], None, []
        mortal = places
        if any(map(_parts, places)):
            wholes = [each for each in places if each.parts]
            family = _family(wholes, places)
            mortal = {each: at for each, at in places.items() if not each.parts}
        buffers, deaths = [*places], (*map(mortal.get, garbage),)
        key = (
            (*self.calls,),
            (*map(places.__getitem__, self._buffers),),
            deaths,
            (*pending,),
            (*(at for at in unheld.values() if at not in deaths),) if unheld else (),
            (*map(_mask, buffers),),
            family,
            is_followed,
            comes_round,
        )
        template = self._templates.get(key) or self._compile(key, buffers)
        self._credit = min(self._credit + len(self.calls) // 2, CREDIT)
        if len(self.calls) < 2 * (FEWEST_CALLS + len(template.added)):
            self.calls[0].idle = IDLE
        unrelated = [each for each in garbage if each not in places] if None in deaths else []
        staged = None
        if template.staged is not None:
            node, like = template.staged[0].node(buffers, scalars), template.staged[1]
            staged = Staged(
                node,
                like.sink,
                templates.placed(like.output, scalars),
                [scalars[each.position] for each in like.scalars],
            )
        return _Sending(
            template,
            buffers,
            scalars,
            dict(zip(template.promised, self._promised, strict=True)),
            len(garbage),
            unrelated,
            [each for each in wholes if not each.handles] if wholes else wholes,
            [nodes[at] for at in template.ended],
            [each.node(buffers, scalars) for each in template.added],
            staged,
            [],
        )

    def _compile(self, key: tuple[Any, ...], buffers: Sequence[Buffer]) -> Template:
        template, count = (
            templates.compiled(Outline(*key), [*map(_nbytes, buffers)], self.fusion),
            len(self.calls) // 2,
        )
        if self._kept > KEPT_CALLS:
            self.forget()
        self._templates[key] = template
        self._kept += count + len(self.fusion.pending)
        self._credit -= 2 * count + len(self.fusion.pending) + 4
        if self._credit < 0:
            self._credit, self._resting = CREDIT // 16, CREDIT // 16 * REST
        return template

    def _finish(self, run: _Sending) -> None:
        fusion, template, buffers, tokens = self.fusion, run.template, run.buffers, run.tokens
        # Memory that the run does not use goes back first.
        for buffer in run.unrelated:
            fusion.lifetimes.discard(buffer)
        self._dispatcher.run_series(
            template.series, buffers, template.temporaries, run.scalars, run.promised, tokens
        )
        for at, instruction, mask in template.writes:
            buffers[at].note_write(tokens[instruction], mask)
        if run.ended or run.added or run.staged:
            fusion.replace(run.ended, run.added, run.staged)
        if template.dropped or fusion.lifetimes.dropped:
            fusion.lifetimes.recount([buffers[at] for at in template.dropped])
        self._garbage += run.dead_wholes
        while run.deaths:
            del self._garbage[0]
            run.deaths -= 1
        self._buffers, self._scalars, self._promised, self._sending = [], [], [], None
        self._runs += 1


def _family(wholes: Sequence[Buffer], places: dict[Buffer, int]) -> Family:
    """Gives the parts of these buffers places too."""
    parts = tuple(
        (places[whole], tuple(places.setdefault(part, len(places)) for part in whole.leaves))
        for whole in wholes
    )
    numbers = {0: 0}
    return Family(parts, tuple(numbers.setdefault(each.id, len(numbers)) for each in places))


class Promises:
    """The owner of the tokens in an open run. Whatever is asked of one sends that run first."""

    def __init__(self, replayer: Replayer, client: Client) -> None:
        self._replayer = replayer
        self._client = client

    def token(self, site: str, kind: type[Token[Any]]) -> Token[Any]:
        """It gets its id and its workers when its run is sent."""
        token: Any = object.__new__(kind)
        token._owner, token._id, token._queue, token._site, token._done = self, 0, None, site, False
        return token  # type: ignore[no-any-return]

    def wait(self, token: Token[Any]) -> Awaitable[None]:
        """Tasks that wait together share a run, so it is the wait that sends it."""
        return self._client.wait(token)

    def __getattr__(self, name: str) -> Any:
        with self._client.lock:
            self._replayer.send()
        return getattr(self._client, name)
