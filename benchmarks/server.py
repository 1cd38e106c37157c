"""A web server on loopback that is as slow, or as faulty, as it is told to be."""

from __future__ import annotations

import contextlib
import http.server
import os
import re
import socket
import struct
import threading
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PIECE = 2**18


class Server(http.server.ThreadingHTTPServer):
    """Serves a folder for the length of a `with` block.

    Attributes:
        faults: What goes wrong with the next requests: a status, "reset", "short" or "silence".
        requests: The path of each request so far.
        sent: The bytes of all bodies so far.
        headers: From the number of a request and the headers of its answer to those to send.
        intercept: From a request's path and headers to the status, headers and body of an answer
            that takes the place of the file; or to None.
    """

    daemon_threads, request_queue_size = True, 512

    def __init__(self, folder: Path, latency: float = 0, bytes_a_second: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.latency, self.bytes_a_second = folder, latency, bytes_a_second
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults: list[int | str] = []
        self.requests: list[str] = []
        self.sent, self.has_ranges, self.token = 0, True, ""
        self.headers: Callable[[int, dict[str, str]], dict[str, str]] = lambda _, headers: headers
        self.intercept: Callable[[str, Any], tuple[int, dict, bytes] | None] = lambda *_: None
        self._lock, self._free_at = threading.Lock(), 0.0

    def __enter__(self) -> Server:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up as they please."""

    def spend(self, size: int) -> None:
        """Wait until the line, which all connections share, has carried so many bytes."""
        with self._lock:
            self.sent += size
            if self.bytes_a_second:
                self._free_at = max(self._free_at, time.monotonic()) + size / self.bytes_a_second
            due = self._free_at
        time.sleep(max(0, due - time.monotonic()))


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    def do_GET(self) -> None:
        server, fault = self.server, None
        server.requests.append(self.path)
        time.sleep(server.latency)
        with contextlib.suppress(IndexError):
            fault = server.faults.pop(0)
        path = server.folder / urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")
        if fault in ("reset", "silence"):
            if fault == "silence":
                self.rfile.read(1)  # until the client gives up
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif answer := server.intercept(self.path, self.headers):
            status, headers, body = answer
            self._begin(status, len(body), **headers)
            if self.command != "HEAD":
                self.wfile.write(body)
        elif isinstance(fault, int) or server.token not in f"{self.path} {self.headers}":
            self._begin(int(fault or 403), 0)
        elif path.is_dir():
            names = [each.name + "/" * each.is_dir() for each in path.iterdir()]
            page = "".join(f'<a href="{name}">a</a>' for name in names).encode()
            self._begin(200, len(page), **{"Content-Type": "text/html"})
            self.wfile.write(page * (self.command == "GET"))
        elif path.exists():
            self._send(path, is_short=fault == "short")
        else:
            self._begin(404, 0)

    def _begin(self, status: int, length: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, path: Path, is_short: bool) -> None:
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            headers, start, stop = {"ETag": f'"{status.st_mtime_ns}"'}, 0, status.st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if asked and self.server.has_ranges:
                start, stop = int(asked[1]), min(int(asked[2]) + 1, stop)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            code = 416 if start >= stop else 206 if len(headers) > 1 else 200
            self._begin(
                code,
                max(0, stop - start),
                **self.server.headers(len(self.server.requests), headers),
            )
            if is_short:
                stop, self.close_connection = (start + stop) // 2, True
            for at in range(start, stop if self.command == "GET" else 0, _PIECE):
                self.server.spend(size := min(_PIECE, stop - at))
                stream.seek(at)
                self.wfile.write(stream.read(size))
