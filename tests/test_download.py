"""Downloads that meet one another. test_benchmarks.py has those that are broken off or damaged."""

import http.server
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from common.cli import BadInput
from data import download


@pytest.fixture
def server(monkeypatch):
    """Serves one archive, with ranges, once `may_answer` is set."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("set/a.txt", "whole")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.set()
            server.may_answer.wait(10)
            wanted = self.headers["Range"]
            body = archive.getvalue()[int(wanted[6:-1]) if wanted else 0 :]
            if not body:
                return self.send_error(416)
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.may_answer = threading.Event(), threading.Event()
        server.source = download.Source(f"http://127.0.0.1:{server.server_port}/set.zip")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("get", [download.install, download.fetch])
def test_a_second_download_leaves_the_first_alone(server, get):
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(get, server.source, Path("here"))
        assert server.asked.wait(10)
        with pytest.raises(BadInput, match="another command is writing it"):
            get(server.source, Path("here"))
        server.may_answer.set()
        first.result()
    folder = Path("here") if get is download.install else zipfile.Path("here")
    assert (folder / "set/a.txt").read_text() == "whole"


def test_a_part_that_is_longer_than_the_whole_is_begun_again(server):
    server.may_answer.set()
    Path(".set.zip.partial").write_bytes(bytes(9999))
    with pytest.raises(BadInput, match="416.*run the same command again"):
        download.fetch(server.source, Path("set.zip"))
    download.fetch(server.source, Path("set.zip"))
    assert zipfile.Path("set.zip", "set/a.txt").read_text() == "whole"
