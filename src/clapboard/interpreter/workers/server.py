"""A worker's request loop. A request names a method of the service, and the reply holds its result or its error."""

import socket
import sys
from contextlib import suppress
from importlib import import_module, util
from typing import Any

from .channel import receive_message, send_message

# torch's errors can list every parameter of a model.
MAX_ERROR_LENGTH = 600


class WorkerError(Exception):
    """An error that the user can act on. The parent raises it as ClapboardError(cause, advice)."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.advice = advice


def format_exception(error: BaseException) -> str:
    """Return the type and the shortened message of `error`, as a sentence on one line."""
    text = " ".join(str(error).split()).rstrip(".")
    if len(text) > MAX_ERROR_LENGTH:
        # LeRobot gives the cause after the whole configuration, so the end is kept too.
        text = f"{text[: MAX_ERROR_LENGTH // 2]} ... {text[-MAX_ERROR_LENGTH // 2 :]}"
    return f"{type(error).__name__}: {text}."


def serve_requests(connection: socket.socket, module_name: str) -> None:
    """Answer the requests on `connection` with the service of `module_name`, until the parent closes it.

    The first message, which answers no request, says whether the service could be created.
    """
    with suppress(EOFError, ConnectionError):
        try:
            service = import_module(module_name, __package__).create_service()
        except Exception as error:
            reason = (
                f"cannot import LeRobot: {format_exception(error)}" if util.find_spec("lerobot") else "lacks LeRobot."
            )
            advice = "Install LeRobot 0.7.1 or later there, or name another environment with lerobot_python in the rig."
            send_message(connection, {"cause": f"{sys.executable} {reason}", "advice": advice})
            return
        send_message(connection, {"result": None})
        while True:
            send_message(connection, _execute_request(service, **receive_message(connection)))


def _execute_request(service: Any, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(service, method)(**arguments)}
    except WorkerError as error:
        return {"cause": error.cause, "advice": error.advice}
    except Exception as error:
        # LeRobot, its plug-ins and torch have no common exception type.
        return {"cause": f"LeRobot raised {format_exception(error)}", "advice": ""}
