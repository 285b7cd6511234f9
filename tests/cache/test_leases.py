import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorrelay_workers.cache import progress, shared
from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.cache.shared import SharedCache
from tests.cache.rig import entry
from tests.support.gates import eventually

KEY, DATA = entry().key, entry().encode()


@pytest.fixture
def job(tmp_path):
    return CacheSettings.here(tmp_path / "job")


async def test_of_many_claims_at_once_one_is_granted_and_the_rest_get_its_entry(job):
    cache = SharedCache(lease=60)
    answers = await asyncio.gather(*(cache.claim(job, KEY, str(number)) for number in range(50)))
    assert sorted(answers) == ["busy"] * 49 + ["granted"]
    *waited, _ = await asyncio.gather(
        *(cache.wait(job, KEY) for _ in range(49)), cache.offer(job, [(KEY, DATA)])
    )
    assert waited == [DATA] * 49


async def test_a_lease_lasts_while_it_is_renewed_and_no_longer(job, monkeypatch):
    now = 0
    monkeypatch.setattr(shared, "time", type("Clock", (), {"monotonic": lambda: now}))
    cache = SharedCache(lease=3)
    assert await cache.claim(job, KEY, "slow") == "granted"
    for now in range(2, 60, 2):  # noqa: B007
        assert await cache.claim(job, KEY, "next") == "busy"
        await cache.renew(job, [(KEY, "slow")])
    now += 4
    assert await cache.wait(job, KEY) is None
    assert await cache.claim(job, KEY, "next") == "holder silent"
    await cache.give_up(job, KEY, "slow")
    assert await cache.claim(job, KEY, "third") == "busy"
    await cache.give_up(job, KEY, "next")
    assert await cache.claim(job, KEY, "third") == "granted"


@pytest.mark.parametrize(("died", "answer"), [(True, "holder died"), (False, "granted")])
async def test_a_lease_passes_on_at_once_when_its_worker_is_gone(job, died, answer):
    cache = SharedCache(lease=60)
    await cache.claim(job, KEY, "node:12/a")
    await cache.release(["node:1"], died)
    assert await cache.claim(job, KEY, "node:3/b") == "busy"
    await asyncio.gather(cache.wait(job, KEY), cache.release(["node:12"], died))
    assert await cache.claim(job, KEY, "node:3/b") == answer


async def test_another_cache_dir_shares_nothing(job, tmp_path):
    cache = SharedCache()
    await cache.offer(job, [(KEY, DATA)])
    assert await cache.claim(CacheSettings.here(tmp_path / "other"), KEY, "a") == "granted"


async def test_its_disk_serves_what_its_memory_has_lost(job, monkeypatch):
    monkeypatch.setattr(shared, "MAX_BYTES", len(DATA) + 10)
    cache = SharedCache()
    await cache.offer(job, [(KEY, DATA), (entry(1).key, entry(1).encode())])
    assert await cache.wait(job, KEY) is None
    eventually(lambda: job.disk().get(KEY))
    assert await cache.claim(job, KEY, "a") == await SharedCache().claim(job, KEY, "a") == DATA


async def test_what_it_serves_from_memory_goes_back_on_a_cleared_disk(job, monkeypatch):
    monkeypatch.setattr(shared, "DISK_SECONDS", 0)
    cache = SharedCache()
    await cache.offer(job, [(KEY, DATA)])
    eventually(lambda: job.disk().get(KEY))
    job.disk().clear()
    assert await cache.claim(job, KEY, "a") == DATA
    eventually(lambda: job.disk().get(KEY))


def test_a_compile_has_stalled_only_once_it_stops_using_a_processor(monkeypatch):
    monkeypatch.setattr(progress, "STALL_SECONDS", 0.05)
    spent, watch = iter([1, 2, 3, 3]), progress.Progress()
    monkeypatch.setattr(watch, "_processor_seconds", lambda: next(spent))
    assert [time.sleep(0.06) or watch.has_stalled() for _ in range(4)] == [False, False, False, True]


def test_the_work_of_a_child_process_counts_as_progress():
    watch = ThreadPoolExecutor(1).submit(progress.Progress).result()  # That thread does no more.
    before = watch._processor_seconds()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as compiler:
        try:
            eventually(lambda: watch._processor_seconds() > before + 0.1)
        finally:
            compiler.kill()
