"""Serves a clip behind a login, and records the test network's packets until it is stopped.

Usage: HOST CLIP USER:PASSWORD CAPTURE
"""

import socket
import sys
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ETH_P_ALL = 3
host, clip, login, capture = sys.argv[1:]
video = Path(clip).read_bytes()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_authorized = (
            self.headers["Authorization"] == f"Basic {b64encode(login.encode()).decode()}"
        )
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        body = video[start:] if is_authorized else b""
        self.send_response(206 if is_authorized else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes {start}-{len(video) - 1}/{len(video)}")
        self.end_headers()
        self.wfile.write(body)


packet_socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
packet_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 26)
packet_socket.bind(("lan", ETH_P_ALL))
threading.Thread(target=ThreadingHTTPServer((host, 8000), Handler).serve_forever).start()
print("ready", flush=True)
with Path(capture).open("wb", buffering=0) as file:
    while True:
        file.write(packet_socket.recv(1 << 17))
