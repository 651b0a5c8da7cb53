import socket
from collections.abc import Iterable
from typing import Any

from _typeshed import WriteableBuffer

def recvmsg_into(
    sock: socket.socket, buffers: Iterable[WriteableBuffer]
) -> tuple[int, list[tuple[int, int, bytes]], int, Any]: ...

scatter = recvmsg_into
