"""What the cache's tests share."""

import hashlib

from click.testing import CliRunner

from tensorrelay.cli import main
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.tiers import Lease


def entry(number=0, size=100):
    key = hashlib.sha256(b"%d" % number).hexdigest()
    return Entry(key, f"kernel_{number}", "sm_90", "nvrtc 12.9.86", bytes([number % 256]) * size)


def path(disk, entry):
    return disk.folder / f"{entry.key}.kernel"


def cli(folder, command, *arguments):
    words = ["cache", command, f"--cache-dir={folder}", *map(str, arguments)]
    return CliRunner().invoke(main, words, catch_exceptions=False)


class Cluster:
    """Answers from `answers`, and otherwise grants the lease."""

    def __init__(self):
        self.answers = lambda key: None
        self.held = set()
        self.offered = {}
        self.stalled = []

    def claim(self, key, stalled):
        if (answer := self.answers(key)) is not None:
            return answer
        self.held.add(key)
        self.stalled.append(stalled)

        def end(entry):
            self.held.discard(key)
            if entry is not None:
                self.offer(entry)

        return Lease(end)

    def offer(self, entry):
        self.offered[entry.key] = entry
