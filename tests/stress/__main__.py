"""`python -m tests.stress`: simulated schedules, real kills and a soak. Exits with 1 on any fault."""

import argparse
import os
import sys
import tempfile
import time

from tests.stress import kills, rig, schedules, soak
from tests.support.sandbox import Sandbox

PROMISED_SECONDS = 5


def simulate(options):
    events, faults = schedules.run(options.schedules, options.seed)
    return f"{options.schedules:,} schedules, {events:,} events", faults


def kill(options):
    done = _sandboxed(kills.run, options.kills, options.seed, seconds=rig.PATIENCE * (options.kills + 2))
    nodes, worst = sum(kill.of_node for kill in done), max((kill.seconds for kill in done), default=0)
    summary = (
        f"{len(done) - nodes} workers and {nodes} nodes killed under {sum(kill.ops for kill in done):,} ops, "
        f"{sum(kill.lost for kill in done):,} of them lost\n"
        f"  worst time from Ray noticing a death to the last dependent token: {worst:.3f} s"
    )
    return summary, [f"that is over the {PROMISED_SECONDS} s promised"] * (worst > PROMISED_SECONDS)


def steep(options):
    done = _sandboxed(soak.run, options.soak, options.seed, seconds=options.soak + 5 * rig.PATIENCE)
    lines = [f"{done.programs:,} programs, {done.ops:,} ops; MiB in the second quarter and in the last:"]
    lines += (f"  {name:<13}{a / 2**20:7.1f}{b / 2**20:7.1f}" for name, (a, b) in done.memory.items())
    return "\n".join(lines), [f"the memory of the {name} grows" for name in done.growing]


PARTS = {"schedules": simulate, "kills": kill, "soak": steep}


def _sandboxed(function, *args, seconds):
    with Sandbox() as sandbox:
        return sandbox.child().run(function, *args, seconds=seconds)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.stress", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000, metavar="N", help="default: 10,000")
    parser.add_argument("--kills", type=int, default=50, metavar="N", help="every fifth a node; default: 50")
    parser.add_argument("--soak", type=float, default=600, metavar="SECONDS", help="default: 600")
    parser.add_argument("--seed", type=int, default=0, help="the first seed of each part")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may be repeated")
    options, failed = parser.parse_args(arguments), False
    for name in options.only or PARTS:
        print(f"{name}: ", end="", flush=True)
        start = time.monotonic()
        try:
            summary, faults = PARTS[name](options)
        except AssertionError as error:
            summary, faults = "stopped", [str(error)]
        verdict = f"FAULTS: {len(faults)}" if faults else "no fault"
        print(summary, *faults[:5], f"  {verdict} ({time.monotonic() - start:.0f} s)", sep="\n", flush=True)
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORRELAY_CACHE_DIR"] = cache
        sys.exit(main())
