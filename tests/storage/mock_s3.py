"""An S3 server in memory for small objects, which refuses or delays requests as a test tells it to."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from storage.seaweed import BUCKET


class MockS3(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"s3://{BUCKET}/run"
        self.objects = {}
        self.calls = []  # each request's operation, such as "Put"
        self.batches = []  # the number of keys in each DeleteObjects
        self.refused = {}  # by operation, the status and code of its answer
        self.batch_errors = {}  # by key, the code that DeleteObjects reports for it
        self.before = lambda operation, key: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *request):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # tests kill clients
            super().handle_error(*request)

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        url = urlsplit(self.path)
        key, query = unquote(url.path).removeprefix(f"/{BUCKET}")[1:], parse_qs(url.query)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        operation = {
            "GET": "Get" if key else "List",
            "HEAD": "Head",
            "PUT": "ConditionalPut" if "If-None-Match" in self.headers else "Put",
            "DELETE": "Delete",
            "POST": "DeleteObjects",
        }[self.command]
        self.server.calls.append(operation)
        self.server.before(operation, key)
        if operation in self.server.refused:
            status, answer = _error(*self.server.refused[operation])
        else:
            status, answer = self.carry_out(operation, key, query, body)
        self.send_response(status)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_POST = respond

    def carry_out(self, operation, key, query, body):
        objects = self.server.objects
        if operation == "List":
            return 200, _listing(list(objects), query["prefix"][0])
        if operation == "DeleteObjects":
            return 200, self.delete_objects(body)
        if operation == "Delete":
            objects.pop(key, None)
            return 204, b""
        if operation == "ConditionalPut" and key in objects:
            return _error(412, "PreconditionFailed")
        if operation in ("Put", "ConditionalPut"):
            objects[key] = body
            return 200, b""
        if key not in objects:
            return _error(404, "NoSuchKey") if key else (200, b"")
        first, last = map(int, self.headers.get("Range", f"bytes=0-{1 << 40}")[6:].split("-"))
        return 200, objects[key][first : last + 1]

    def delete_objects(self, body):
        keys = [element.text for element in ElementTree.fromstring(body).iterfind(".//{*}Key")]
        self.server.batches.append(len(keys))
        errors = ""
        for key in keys:
            if code := self.server.batch_errors.get(key):
                errors += f"<Error><Key>{escape(key)}</Key><Code>{code}</Code></Error>"
            else:
                self.server.objects.pop(key, None)
        return f"<DeleteResult>{errors}</DeleteResult>".encode()


def _error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()


def _listing(keys, prefix):
    entries = set()
    for key in keys:
        if key.startswith(prefix):
            name, is_folder, _ = key.removeprefix(prefix).partition("/")
            path = escape(prefix + name)
            if is_folder:
                entries.add(f"<CommonPrefixes><Prefix>{path}/</Prefix></CommonPrefixes>")
            else:
                entries.add(f"<Contents><Key>{path}</Key><Size>0</Size></Contents>")
    return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>".encode()
