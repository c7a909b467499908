"""`python __main__.py MODULE DESCRIPTOR`: serves `MODULE.create_service()` on the socket DESCRIPTOR.

It is run by path, and imports its directory as a top-level package. Putting the directory that contains `clapboard`
on sys.path instead would expose packages that were built for another Python.
"""

import ctypes
import signal
import socket
import sys
from importlib import import_module, util
from pathlib import Path

PACKAGE_NAME = "clapboard_workers"
PR_SET_PDEATHSIG = 1


def main() -> None:
    """Serve requests until the parent closes the socket or exits."""
    module_name, descriptor = sys.argv[1:]
    # The kernel sends this signal when the parent exits, even if the worker is blocked in native code.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    spec = util.spec_from_file_location(PACKAGE_NAME, Path(__file__).with_name("__init__.py"))
    assert spec
    sys.modules[PACKAGE_NAME] = util.module_from_spec(spec)
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    import_module(f"{PACKAGE_NAME}.server").serve_requests(connection, module_name)


if __name__ == "__main__":
    main()
