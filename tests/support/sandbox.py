"""Python processes with a home and a Ray folder of their own, for tests that start or kill a whole Ray."""

import contextlib
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


class Sandbox:
    """Its processes are known by their working folder, which an orphan keeps too.

    Its Ray runs as after a plain install, unless `extras` gives it the dashboard and the metrics agent.
    """

    def __init__(self, *, extras=False):
        self._extras = extras
        # Not under pytest's folder: the paths of Ray's sockets have to fit 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="tr-", dir="/tmp")).resolve()
        self._children = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for child in self._children:
            child.process.wait()
        refused = self.lines("refused")
        shutil.rmtree(self.folder, ignore_errors=True)
        assert not refused, refused

    def environment(self):
        path = [Path(__file__).parent / "offline", ROOT, os.environ.get("PYTHONPATH")]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= dict.fromkeys(["HOME", "RAY_TMPDIR", "TENSORRELAY_TEST_SANDBOX"], str(self.folder))
        environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [self.folder, *path])))
        environment["CUDA_VISIBLE_DEVICES"] = ""
        environment["TENSORRELAY_TEST_RAY"] = "default" if self._extras else "minimal"
        return environment

    def child(self, *launcher):
        """`launcher` is a command that runs its arguments."""
        log = self.folder / f"output-{len(self._children)}"
        self._children.append(Child(self.folder, self.environment(), log, launcher))
        return self._children[-1]

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if process.info["cwd"] == str(self.folder) and is_alive(process.pid)
        ]

    def require_only(self, *children, seconds=0):
        deadline, allowed = time.monotonic() + seconds, {child.process.pid for child in children}
        while left := [process for process in self.processes() if process.pid not in allowed]:
            assert time.monotonic() < deadline, f"left behind: {left}"
            time.sleep(0.05)

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []


class Child:
    """An interpreter that runs top-level functions on its main thread, and keeps its state between them."""

    def __init__(self, folder, environment, log, launcher):
        self._pipe, theirs = Pipe()
        self._log = log
        with theirs, log.open("w") as output:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-X", "faulthandler", "-um", __name__, str(theirs.fileno())],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def run(self, function, *args, seconds=200):
        self._pipe.send((function.__module__, function.__name__, args, True))
        if not self._pipe.poll(seconds):
            self.process.send_signal(signal.SIGABRT)  # It prints every thread's stack.
            self.process.wait()
        try:
            failure, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            failure, result = f"{function.__name__} hung or crashed", None
        assert failure is None, f"{failure}\n\nIts output ends:\n{self.output[-8000:]}"
        return result

    def end_with(self, function, *args):
        """The interpreter exits, as a script's does, when this function returns or raises."""
        self._pipe.send((function.__module__, function.__name__, args, False))

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


def in_child(test):
    """Runs a test's body, which takes no arguments, in the `child` fixture's interpreter."""

    def outside(child):
        child.run(outside)

    outside.__module__, outside.__name__, outside.body = test.__module__, test.__name__, test
    return outside


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _serve(pipe):
    # A shell's background jobs inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.set_inheritable(pipe.fileno(), False)
    while True:
        module, name, args, answer = pipe.recv()
        function = getattr(importlib.import_module(module), name)
        if not answer:
            return function(*args)
        try:
            pipe.send((None, getattr(function, "body", function)(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
