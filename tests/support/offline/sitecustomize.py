"""On a sandbox's path, so every Python process in it refuses, and records, any use of the network."""

import ipaddress
import os
import sys

_FOLDER = os.environ["TENSORRELAY_TEST_SANDBOX"]
_OWN_NETWORK = os.environ.get("TENSORRELAY_TEST_NETWORK")
"""That between the namespaces that a test has made."""
_HOST_OF = {
    "socket.connect": lambda _, address: address[0] if isinstance(address, tuple) else None,
    "socket.sendto": lambda _, address: address[0] if isinstance(address, tuple) else None,
    "socket.sendmsg": lambda _, address: address[0] if isinstance(address, tuple) else None,
    "socket.getaddrinfo": lambda host, *_: host,
    "socket.gethostbyname": lambda host: host,
    "socket.gethostbyaddr": lambda host: host,
    "socket.getnameinfo": lambda address: address[0],
}


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        if host in (None, "localhost"):
            return True
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
        if _OWN_NETWORK and (address.is_unspecified or address in ipaddress.ip_network(_OWN_NETWORK)):
            return True
        return address.is_loopback
    except ValueError:
        return False


def _record(name, line):
    with open(os.path.join(_FOLDER, name), "a") as file:
        file.write(f"{line}\n")


def _audit(event, args):
    if event in _HOST_OF and not is_local(host := _HOST_OF[event](*args)):
        _record("refused", f"{event} {host} by {sys.orig_argv[:3]}")
        raise PermissionError(f"the sandbox refuses {event} to {host}")


if os.environ["TENSORRELAY_TEST_RAY"] == "minimal":
    # Ray imports this to learn whether its extras are installed.
    sys.modules["ray.dashboard.optional_deps"] = None
sys.addaudithook(_audit)
_record("guarded", os.getpid())
