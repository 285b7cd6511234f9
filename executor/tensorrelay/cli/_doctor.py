"""`tensorrelay doctor`: runs each check in a process of its own, so that none can hang or crash the rest."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

import click

from tensorrelay._text import count, plain

_CHILD = "import sys; from tensorrelay.cli._checks import main; main(*sys.argv[1:])"
_LABEL = 14
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red", "skip": None}


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL", "skip"]
    text: str
    remedy: str = ""
    cards: tuple[str, ...] = ()
    """The GPUs that it found, each as CUDA_VISIBLE_DEVICES names it."""


class Check(NamedTuple):
    name: str
    """Of its function in `_checks`."""
    label: str
    seconds: float
    remedy: str
    """For a failure that brings none of its own, such as a crash or a hang."""


_CHECK_DRIVER = "Check that `nvidia-smi` runs and lists the GPU; if not, reinstall the NVIDIA driver."
MACHINE = (
    Check("compiler", "C compiler", 60, "Correct or unset TENSORRELAY_CC, or reinstall ziglang."),
    Check("cache", "Kernel cache", 60, "Set TENSORRELAY_CACHE_DIR to a folder of your own on a local disk."),
    Check("shared_memory", "Shared memory", 60, "Mount a tmpfs on /dev/shm."),
    Check("channels", "Channels", 60, "Correct or unset TENSORRELAY_PORTS."),
    Check("cluster", "Cluster", 60, "Correct or unset RAY_ADDRESS."),
    Check("ray", "Ray", 120, "Read the logs in Ray's folder, /tmp/ray/session_latest/logs."),
)
DRIVER = Check("driver", "NVIDIA driver", 60, _CHECK_DRIVER)
CUPY = Check("cupy", "CuPy", 60, "Uninstall CuPy, and install the cuda12 or cuda13 extra again.")
GPU = Check("gpu", "GPU", 90, _CHECK_DRIVER)
PEERS = Check("peers", "GPU to GPU", 300, "Run it again with NCCL_DEBUG=WARN, and read the workers' logs.")


class _Run:
    def __init__(self, check: Check, card: str | None = None) -> None:
        self._check = check
        self._variables = {} if card is None else {"CUDA_VISIBLE_DEVICES": card}
        self._label = check.label if card is None else f"{check.label} {card}"

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="tensorrelay-doctor-")
        self._answer, self._output = (Path(self._folder.name, name) for name in ("answer", "output"))
        self._deadline = time.monotonic() + self._check.seconds
        # A file, since what a check starts could keep a pipe open.
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, self._check.name, self._answer],
                env=os.environ | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            # A process that is stuck in a driver does not even die.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        self._folder.cleanup()

    def report(self) -> Finding:
        finding = self._await()
        if finding.verdict == "FAIL" and not finding.remedy:
            finding = finding._replace(remedy=self._check.remedy)
        return _show(self._label, finding)

    def _await(self) -> Finding:
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return Finding("FAIL", f"the check did not finish in {self._check.seconds:g} s")
        with suppress(OSError, ValueError):
            return Finding(*json.loads(self._answer.read_text()))
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        last = self._output.read_text(errors="replace").strip().rpartition("\n")[2]
        return Finding("FAIL", f"the check crashed ({how}){last and ': '}{last}")


def _show(label: str, finding: Finding) -> Finding:
    verdict = click.style(finding.verdict.ljust(4), fg=_COLOURS[finding.verdict])
    first, *rest = [plain(line) for line in finding.text.strip().splitlines()[:12] or [""]]
    click.echo(f"{verdict}  {label.ljust(_LABEL)} {first}")
    for line in rest + [f"Remedy: {plain(finding.remedy)}"] * bool(finding.remedy):
        click.echo(textwrap.indent(line, " " * (_LABEL + 7)))
    return finding


@click.command()
def doctor() -> None:
    """Check Ray, the compilers, CuPy and each GPU of this machine, by running kernels.

    The exit status is 1 if a check fails. A warning is no failure, and nor is having no GPU.
    """
    with ExitStack() as running:
        first = [running.enter_context(_Run(check)) for check in (*MACHINE, DRIVER)]
        findings = [run.report() for run in first]
        if not (cards := findings[-1].cards):
            for check in CUPY, GPU, PEERS:
                _show(check.label, Finding("skip", "needs a GPU"))
        elif (cupy := running.enter_context(_Run(CUPY)).report()).verdict == "FAIL":
            findings += cupy, *(_show(check.label, Finding("skip", "needs CuPy")) for check in (GPU, PEERS))
        else:
            findings += [run.report() for run in [running.enter_context(_Run(GPU, card)) for card in cards]]
            if any(finding.verdict == "FAIL" for finding in findings):
                _show(PEERS.label, Finding("skip", "needs the other checks to pass"))
            else:
                findings.append(running.enter_context(_Run(PEERS)).report())
    if failed := sum(finding.verdict == "FAIL" for finding in findings):
        click.echo(f"\n{count(failed, 'check')} failed.")
        raise click.exceptions.Exit(1)
    click.echo(f"\nReady, on {'the GPU' if cards else 'the CPU'}.")
