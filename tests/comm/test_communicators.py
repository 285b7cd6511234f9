"""What NCCL and CUDA IPC both promise, with a thread for each rank; and that their double is strict."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.backends.base import DeviceLostError
from tensorrelay_workers.backends.communicator import IPC, NCCL, PathError, Transfer
from tensorrelay_workers.backends.cuda.peers import base
from tensorrelay_workers.protocol.layout import Layout
from tests.support.cuda.gpu import Gpu
from tests.support.cuda.rig import opened

LAYOUT = Layout.dense("int32", (100,))
both = pytest.mark.parametrize("path", [NCCL, IPC])


class Rank:
    def __init__(self, path, rank, size, card):
        self.gpu, self.rank = Gpu(), rank
        self.gpu.card = card
        with opened("cuda-double", gpu=self.gpu) as self.backend:
            self.communicator = self.backend.communicator(path, rank, size)
        self.out, self.into = (self.backend.allocate(LAYOUT.nbytes) for _ in range(2))

    def send(self, peer, value, nbytes=LAYOUT.nbytes):
        self.backend.upload(self.out, LAYOUT, np.full(LAYOUT.shape, value, np.int32))
        return Transfer(True, peer, self.out.address, nbytes)

    def receive(self, peer, nbytes=LAYOUT.nbytes):
        return Transfer(False, peer, self.into.address, nbytes)

    def issue(self, *groups, join=True):
        with self.communicator.issuing():
            for group in groups:
                self.communicator.start(group)
            if join:
                self.communicator.join()

    def received(self):
        self.communicator.await_kernels()
        values = self.backend.download(self.into, LAYOUT)
        self.backend.fence()()
        return {*values.tolist()}


def together(work, ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return [*threads.map(work, ranks)]


def made(path, size):
    return [Rank(path, rank, size, "one" if path == IPC else str(rank)) for rank in range(size)]


def connected(ranks):
    together(lambda each: each.communicator.connect([own.communicator.greeting for own in ranks]), ranks)
    return ranks


@both
def test_every_pair_exchanges_in_order_and_no_rank_waits_for_the_whole_device(path):
    def work(each):
        seen = []
        for turn, shift in enumerate([1, 2, 1]):
            each.issue(
                [
                    each.send((each.rank + shift) % 3, 10 * turn + each.rank),
                    each.receive((each.rank - shift) % 3),
                ]
            )
            seen += each.received()
        return seen

    ranks = connected(made(path, 3))
    before = [each.gpu.device_synchronisations for each in ranks]
    assert together(work, ranks) == [[2, 11, 22], [0, 12, 20], [1, 10, 21]]
    assert [each.gpu.device_synchronisations for each in ranks] == before


@pytest.mark.parametrize(("path", "cards"), [(NCCL, "abcd"), (IPC, "aabb")])
def test_one_group_takes_uneven_pieces_to_and_from_every_peer_and_a_rank_may_have_none(path, cards):
    def work(each):
        rank, peers = each.rank, sorted({0, 1, 2} - {each.rank}) if each.rank < 3 else []
        group = [each.send(peer, rank, 4 * (1 + rank)) for peer in peers]
        group += (Transfer(False, peer, each.into.address + 40 * peer, 4 * (1 + peer)) for peer in peers)
        each.issue(*[group] * bool(group), join=False)
        each.communicator.await_transfers(0)
        return each.received() - {-1}

    ranks = connected([Rank(path, rank, 4, card) for rank, card in enumerate(cards)])
    assert together(work, ranks) == [{1, 2}, {0, 2}, {0, 1}, set()]


@both
def test_kernels_pass_a_transfer_that_they_have_not_joined(path):
    first, second = connected(made(path, 2))
    second.issue([second.receive(0)], join=False)
    assert second.received() == {-1}
    first.issue([first.send(1, 7)], join=False)
    together(lambda each: each.communicator.await_transfers(0), [first, second])
    assert second.received() == {7}


@both
def test_an_abort_frees_a_stream_that_waits_for_a_peer_and_nothing_counts_as_received(path):
    _, second = connected(made(path, 2))
    second.issue(*[[second.receive(0)]] * 3)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(second.communicator.await_kernels)
        second.communicator.abort()
        with pytest.raises(PathError, match="aborted"):
            waiting.result(30)
    second.backend.fence()()
    with pytest.raises(PathError, match="aborted"):
        second.issue([second.receive(0)])
    second.communicator.close()
    assert not second.gpu.imported


@both
def test_a_peer_that_never_answers_is_given_up_in_the_proof_and_in_a_transfer(path):
    with mock.patch.multiple(base, STALL_SECONDS=0.05):
        _, second = connected(made(path, 2))
        second.issue([second.receive(0)], join=False)
        with pytest.raises(PathError, match="in time"):
            second.communicator.await_transfers(0)
    ranks = made(path, 2)
    with mock.patch.multiple(base, PROOF_SECONDS=0.05), pytest.raises(PathError, match="in time"):
        ranks[0].communicator.connect([each.communicator.greeting for each in ranks])
    for each in second, ranks[0]:
        each.backend.fence()()


@both
def test_a_path_that_brings_wrong_data_fails_its_proof(path):
    ranks = made(path, 2)
    for each in ranks:
        real = each.communicator._enqueue
        each.communicator._enqueue = lambda stream, transfers, real=real: real(
            stream, [transfer._replace(nbytes=transfer.nbytes - 4) for transfer in transfers]
        )
    with pytest.raises(PathError, match="wrong data"):
        connected(ranks)


@pytest.mark.parametrize(("path", "cards"), [(NCCL, "aa"), (IPC, "ab")])
def test_a_path_that_does_not_suit_the_cards_is_refused(path, cards):
    ranks = [Rank(path, rank, 2, card) for rank, card in enumerate(cards)]
    for each in ranks:
        each.gpu.has_peer_access = False
    # Nothing here tells a rank that its peer was refused, so it may wait out its time.
    with mock.patch.multiple(base, PROOF_SECONDS=2), pytest.raises(PathError):
        connected(ranks)


def test_the_double_fails_ranks_that_issue_in_different_orders():
    first, second = connected(made(NCCL, 2))
    first.issue([first.send(1, 1, 4)], [first.send(1, 2, 8)])
    second.issue([second.receive(0, 8)], [second.receive(0, 4)])
    assert not first.communicator._tail[0].done
    with pytest.raises(PathError, match="NCCL says"):
        second.received()
    first.communicator.abort()


def test_memory_that_is_freed_under_its_importer_is_a_fault_which_ends_the_wait():
    first, second = connected(made(IPC, 2))
    first.communicator._memory = None
    gc.collect()
    first.gpu.room()
    second.issue([second.send(0, 1)])
    with pytest.raises(DeviceLostError, match="IllegalAddress"):
        second.received()
