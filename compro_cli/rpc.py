"""Method calls from a worker process to objects in its parent, over a private socket pair.

multiprocessing's managers would need a listening socket, and its connections copy large arrays twice more.
"""

import pickle
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase
from typing import Any

_BUFFER_BYTES = 4 << 20  # Each refill of a smaller buffer would wait for the receiver's GIL.


class Channel:
    """Carries the calls of one task at a time. A spawned process inherits it as an argument."""

    def __init__(self) -> None:
        self._server_socket, self._client_socket = socket.socketpair()
        for endpoint in (self._server_socket, self._client_socket):
            endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def serve_calls(self, services: Sequence[object]) -> None:
        """Run the proxies' calls on `services`, until `open_proxies` exits or the channel is closed."""
        with suppress(EOFError, pickle.UnpicklingError, OSError), self._server_socket.makefile("rwb") as stream:
            for service_index, method_name, arguments in iter(partial(pickle.load, stream), None):
                try:
                    response = getattr(services[service_index], method_name)(*arguments)
                except Exception as error:
                    response = error
                _send_message(stream, response)

    @contextmanager
    def open_proxies(self, service_count: int) -> Iterator[list[Any]]:
        """Yield a proxy for each service of `serve_calls`. If the body raises, the channel must be closed."""
        with self._client_socket.makefile("rwb") as stream:
            yield [_Proxy(stream, service_index) for service_index in range(service_count)]
            _send_message(stream, None)

    def close(self) -> None:
        """End the calls in every process, even in the middle of a message."""
        with suppress(OSError):  # It is closed already.
            self._client_socket.shutdown(socket.SHUT_RDWR)
        self._client_socket.close()
        self._server_socket.close()


class _Proxy:
    def __init__(self, stream: BufferedIOBase, service_index: int) -> None:
        self._stream = stream
        self._service_index = service_index

    def __getattr__(self, method_name: str) -> Any:
        return partial(self._call_method, method_name)

    def _call_method(self, method_name: str, *arguments: object) -> Any:
        _send_message(self._stream, (self._service_index, method_name, arguments))
        response = pickle.load(self._stream)
        if isinstance(response, Exception):
            raise response
        return response


def _send_message(stream: BufferedIOBase, message: object) -> None:
    pickle.dump(message, stream, protocol=5)  # It writes large arrays from their own memory.
    stream.flush()
