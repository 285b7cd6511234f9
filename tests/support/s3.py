"""As much of S3 as reading takes, on 127.0.0.1. The subfolders of a folder are its buckets."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, query = self.server.root / unquote(url.path).strip("/"), dict(parse_qsl(url.query))
        if path.parent == self.server.root and path.is_dir():
            return self._send(200, _listing(path, query.get("prefix", ""), query.get("delimiter")))
        if not path.is_file():
            return self._send(404, b"<Error><Code>NoSuchKey</Code></Error>")
        data, tag = path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if "Range" not in self.headers:
            return self._send(200, data, **tag)
        low, high = self.headers["Range"].removeprefix("bytes=").split("-")
        part = range(len(data))[
            slice(int(low), int(high or len(data)) + 1) if low else slice(-int(high), None)
        ]
        tag["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{len(data)}"
        return self._send(206, data[part.start : part.stop], **tag)

    do_HEAD = do_GET

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        """The tests' output stays clean."""


def _listing(bucket, prefix, delimiter):
    entries = {}
    for file in sorted(bucket.rglob("*")):
        if file.is_file() and (key := str(file.relative_to(bucket))).startswith(prefix):
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                entries[f"<CommonPrefixes><Prefix>{key[: cut + 1]}</Prefix></CommonPrefixes>"] = None
            else:
                entries[f"<Contents><Key>{key}</Key><Size>{file.stat().st_size}</Size></Contents>"] = None
    return (
        f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>".encode()
    )


@contextlib.contextmanager
def serving(root, monkeypatch):
    """With dummy credentials and its own endpoint, a client looks for no other host."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        for name in "AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3":
            monkeypatch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
