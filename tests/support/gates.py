"""ObjectRefs that a test resolves when it chooses, and functions that block a worker until told."""

import asyncio
import itertools
import time
from collections import defaultdict

import ray


@ray.remote(num_cpus=0, max_concurrency=100_000)
class _Keeper:
    def __init__(self):
        self._futures = defaultdict(asyncio.Future)

    async def wait(self, number):
        value = await self._futures[number]
        del self._futures[number]
        if isinstance(value, Exception):
            raise value
        return value

    async def resolve(self, number, boxed):
        self._futures[number].set_result(boxed[0])


class Gates:
    def __init__(self, **options):
        self._keeper = _Keeper.options(**options).remote()
        self._numbers = itertools.count()

    def __call__(self):
        """A pending ObjectRef, and a function that resolves it, or fails it if given an exception."""
        number = next(self._numbers)
        return self._keeper.wait.remote(number), lambda value=None: self._keeper.resolve.remote(
            number, [value]
        )


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def block(folder, *_):
    """For `ex.call`: says that it has started, and returns once the test has made `folder / "go"`."""
    (folder / "started").touch()
    eventually((folder / "go").exists, 120)
