"""moto's imitation of S3 on loopback, with one bucket, which can be told to refuse requests."""

import threading
import urllib.parse

import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class S3:
    """`options` are the storage options that lead to it, and `store` is a client."""

    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self._refusals = []
        self._marker = ""
        endpoint = f"http://127.0.0.1:{self._server.port}"
        self.options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": endpoint}
        self.store = s3fs.S3FileSystem(**self.options, skip_instance_cache=True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.store.mkdir("bucket")
        return self

    def __exit__(self, *exception):
        self._refusals = []
        self.store.rm("bucket", recursive=True)  # moto keeps its buckets for the whole process
        self._server.shutdown()

    def refuse(self, marker, status, code, times):
        """Refuse the next requests that have `marker` in their address."""
        self._marker = marker
        self._refusals = [(status, code)] * times

    def _answer(self, request, begin_answer):
        if self._refusals and self._marker in urllib.parse.unquote(request["REQUEST_URI"]):
            status, code = self._refusals.pop()
            begin_answer(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return self._moto(request, begin_answer)
