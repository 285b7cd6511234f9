"""What holds between any two events of a simulation, and once it is over."""

from collections import defaultdict

from tensorrelay._client import credits, downlink
from tensorrelay._client import queue as command_queue
from tensorrelay_workers.protocol.signature import READ


def check_client(client):
    table, budget = client.table, client.pool.credits
    weights = defaultdict(int)
    for token in table.unsettled.values():
        queues = token._waits_on()
        assert queues or not token._done
        for each in queues:
            assert not each.lost
            weights[each] += token._weight
    for each in client.pool.queues:
        assert each.submitted - each.settled == weights[each]
        assert each.link is None or each.link._open_calls <= downlink.OPEN_CALLS
        assert len(each._marks) <= 1 or each._marks[-2][1] - each.admitted < command_queue.WINDOW
    assert all(token._id in table.unsettled for token in table.outside)

    granted = {id(transfer): transfer for transfer in budget._halves.values() if transfer.granted}
    for route, in_flight in budget._in_flight.items():
        sizes = [transfer.nbytes for transfer in granted.values() if transfer.route == route]
        assert in_flight == sum(sizes)
        assert in_flight <= credits.BUDGET or max(sizes) == in_flight


def check_worker(process):
    engine, store = process.worker.engine, process.worker.store
    queues, held = engine._tracker.queues, engine._held
    stored = sum(block.nbytes for block in (store.blocks | store.spiller.clean).values())
    assert process.backend.used >= stored if store.recordings else process.backend.used == stored
    assert process.backend.used <= (process.backend.memory_limit or float("inf"))
    check_store(store, engine)
    assert not engine._aborting
    followers = [follower.id for op in held.values() for follower in op.followers]
    for op in held.values():
        followed = followers.count(op.id)
        phases = sum(phase is not queues[phase.buffer].first for phase in op.phases)
        assert op.lacking == len(op.unresolved) + followed + phases + (op in op.step.waiting) + op.screening
        to_ask = op.step.metered and op.unresolved == {0} and op.lacking == 1 and not op.asked
        assert (op.lacking == 0 or to_ask) == (op.started or op.id in engine._ready + engine.admission.parked)
    for queue in queues.values():
        assert queue.first.ops if queue.first else queue.poison
        phase, latest = queue.first, 0
        while phase:
            assert phase.mode == READ or len(phase.ops) <= 1
            assert all(op_id in held and op_id > latest for op_id in phase.ops)
            phase, latest = phase.next, max(phase.ops, default=latest)


def check_store(store, engine):
    spiller = store.spiller
    assert store.blocks.keys().isdisjoint(spiller.copies)
    assert spiller.clean.keys() <= spiller.copies.keys()
    assert store.pins.keys() <= engine._under_way.keys()
    for rank in engine._ranks._ranks.values():
        if rank.op.id in store.pins and not rank.op.failure:
            assert all(map(store.is_resident, rank.op.buffers)), "a rank's buffer has left the device"
    if spiller.file is not None:
        # The copies and the holes tile the file.
        on_disk = [
            (each.start, each.start + each.nbytes)
            for each in spiller.copies.values()
            if not each.is_asynchronous
        ]
        edges = [
            0,
            *(edge for stretch in sorted(on_disk + spiller.file._holes) for edge in stretch),
            spiller.file.size,
        ]
        assert edges[::2] == edges[1::2]


def check_nothing_is_left(stream, network):
    table, pool, fusion = stream.table, stream.client.pool, stream.fusion
    assert not table.unsettled
    assert not stream.client.barriers
    assert not fusion.pending
    assert not fusion.staged
    assert not fusion.lifetimes.dropped
    assert not table.outside
    assert not table._borrowed
    assert not table.collectives
    assert not table._ahead
    assert not any(pool.credits._advanced.values())
    assert not any(each.link.by_call or each.link.session._ahead for each in pool.queues if each.link)
    assert not pool.credits._halves
    for process in network.workers:
        if process.alive:
            worker = process.worker
            engine = worker.engine
            assert process.backend.used == 0, "memory is left"
            assert not (worker.store.blocks)
            assert not (worker.store.recordings)
            assert not (worker.store.copies)
            assert not (worker.store.pins)
            assert not (engine.admission._pinning)
            assert not (engine.admission._crowded)
            assert not (engine._tracker.queues)
            assert not (engine._held)
            assert not (engine._queue)
            assert not (engine._failed)
            assert not (engine._early)
            assert not (engine._doomed)
            assert not (engine._wanted)
            assert not (engine._under_way)
            assert not (worker.ranks._ranks)
            assert not worker.mailbox._boxes, "a mailbox is left"
            assert not (process.uplink.link.session._ahead)
            assert not (engine.admission._needs)
            assert not (engine.admission._total)
            assert not (engine._tracker.orphans)
            assert not (process.uplink.link.by_call)
            assert not (process.gateway and process.gateway.remote._destinations)
    assert not [ref for ref in network.stored if ref.owner.alive], "an object is left in the store"
