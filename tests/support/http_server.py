"""An HTTP or HTTPS server on loopback, and certificates for it."""

import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(OSError):
            self.server.handle_get(self)

    def send_head(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def send_body(self, data, **headers):
        self.send_head(Content_Length=len(data), **headers)
        self.wfile.write(data)

    def send_file(self, directory):
        path = directory / self.path.partition("?")[0].lstrip("/")
        self.send_body(path.read_bytes()) if path.is_file() else self.send_head(404)

    def log_message(self, *_):
        pass


@contextmanager
def serve_http(handle_get, *, certificate=None):
    """Yield the base URL. `handle_get(request)` may wait on `request.server.stopped`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.handle_get, server.stopped = handle_get, threading.Event()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.stopped.set()
            server.shutdown()


def create_certificate(path, *, issuer=None, host="IP:127.0.0.1", days=2):
    """Write a PEM certificate, and its key beside it. Without `issuer` it is self-signed."""

    def run_openssl(*arguments):
        subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)

    key, request = path.with_suffix(".key"), path.with_suffix(".csr")
    run_openssl(
        *("req", "-new", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"),
        *("-subj", f"/CN={path.stem}", "-addext", f"subjectAltName={host}"),
        *(
            "-addext",
            f"basicConstraints=CA:{str(issuer is None).lower()}",
            "-keyout",
            key,
            "-out",
            request,
        ),
    )
    signer = ("-CA", issuer, "-CAkey", issuer.with_suffix(".key")) if issuer else ("-key", key)
    run_openssl(
        *("x509", "-req", "-in", request, "-copy_extensions", "copy", *signer),
        *("-days", days, "-out", path),
    )
    return path
