"""A script: kills the processes that its arguments name once its standard input closes.

When a driver is killed Linux ends its Ray, but Ray's agents then spend a minute trying to report that.
"""

import contextlib
import sys

import psutil


def main() -> None:
    processes = []
    for pid in sys.argv[1:]:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil checks that the id has not passed to another process.


if __name__ == "__main__":
    main()
