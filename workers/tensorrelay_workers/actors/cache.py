"""The cache actor, found by name so that every job on the cluster with the same folder shares it."""

import hashlib
import logging
from typing import Any

import ray

from tensorrelay_workers.cache.shared import LEASE, SharedCache

logger = logging.getLogger("tensorrelay")

_CacheActor: Any = ray.remote(SharedCache)


def cache_actor(cache_dir: str | None) -> Any:
    """Starts it if it is not there. It lasts while anyone holds it and the process that started it lives."""
    digest = hashlib.sha256((cache_dir or "").encode(errors="surrogateescape")).hexdigest()[:16]
    return _CacheActor.options(
        name=f"kernel-cache-{digest}",
        namespace="tensorrelay",
        get_if_exists=True,
        num_cpus=0,
        max_restarts=-1,
        max_concurrency=100_000,
        scheduling_strategy="DEFAULT",
    ).remote()


class CacheClient:
    def __init__(self, cache_dir: str | None, actor: Any) -> None:
        self._cache_dir = cache_dir
        self._actor = actor

    def claim(self, key: str) -> bytes | None:
        try:
            binary: bytes | None = ray.get(self._actor.claim.remote(key), timeout=2 * LEASE)
        except Exception as error:
            logger.debug("compiling without the cache actor: %s", error)
            if isinstance(error, ray.exceptions.ActorDiedError):
                self._actor = cache_actor(self._cache_dir)
            return None
        return binary

    def release(self, key: str, binary: bytes | None) -> None:
        # Asking for the outcome keeps Ray from logging a failure that costs only time.
        self._actor.release.remote(key, binary).future()
