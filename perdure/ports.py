"""Choosing TCP ports."""

import socket


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=2048)


def listen_on_usual_or_free(host: str, usual: int) -> socket.socket:
    try:
        return listen(host, usual)
    except OSError:
        return listen(host, 0)


def usual_or_free(host: str, usual: int) -> int:
    with listen_on_usual_or_free(host, usual) as listener:
        return int(listener.getsockname()[1])
