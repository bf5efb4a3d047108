"""Data at a URL or in an archive is read completely despite connection errors, which are not reported as corruption."""

import gc
import gzip
import http.server
import io
import json
import random
import re
import tarfile
import threading
import zipfile
from contextlib import suppress

import aiohttp
import pandas
import pytest

import lmppl
from lmppl.data.sources import http_stream
from lmppl.data.sources.filesystem import list_files
from lmppl.utils import retries

RECORDS = [{"text": random.Random(index).randbytes(200).hex()} for index in range(600)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


class RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_headers(200, {"Content-Length": len(self.server.content)})

    def do_GET(self):
        server = self.server
        server.requested_ranges.append(self.headers["Range"])
        if status := server.before_response(len(server.requested_ranges)):
            return self.send_error(status)
        status, headers, body = 200, {}, server.content
        if server.supports_ranges and (match := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, last = int(match[1]), min(int(match[2] or len(body)), len(body) - 1)
            status, headers = 206, {"Content-Range": f"bytes {start}-{last}/{len(body)}"}
            body = body[start : last + 1]
        self.send_headers(status, headers | ({"Content-Length": len(body)} if server.sends_length else {}))
        with suppress(ConnectionError):
            self.wfile.write(body[: server.drop_offsets.pop(0) if server.drop_offsets else None])
            self.wfile.flush()
            server.after_response()

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in (self.server.headers | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0,) * 6)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as http_server:
        vars(http_server).update(content=JSON_LINES, headers={"ETag": '"1"'}, requested_ranges=[])
        vars(http_server).update(supports_ranges=True, sends_length=True, drop_offsets=[])
        vars(http_server).update(before_response=lambda request_number: 0, after_response=lambda: None)
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def open_url(url):
    (file,), _ = list_files(url)
    return file.open()


def compute_fingerprint(data, **settings):
    """Return the signature, which contains a hash of all the text that was read."""
    return lmppl.evaluate("uniform", data, tokenizer="byte", **settings).signature


def drop_after_first_read(server, stream):
    """Read from a response that then ends early. Without the wait, aiohttp may discard all that it has received."""
    has_read = threading.Event()
    server.drop_offsets, server.after_response = [100_000], has_read.wait
    head = stream.read(1000)
    has_read.set()
    return head


SERVER_TYPES = {
    "ranges": {},
    "no ranges": {"supports_ranges": False},
    "no validator": {"headers": {}},
    "no length": {"sends_length": False},
}


@pytest.mark.parametrize("server_type", SERVER_TYPES)
@pytest.mark.parametrize("seed", range(3))
def test_a_read_resumes_after_dropped_connections(server, server_type, seed):
    vars(server).update(SERVER_TYPES[server_type])
    with open_url(f"{server.url}/a.jsonl") as stream:
        head = drop_after_first_read(server, stream)
        server.drop_offsets = random.Random(seed).sample(range(40_000), 3)
        server.before_response = lambda request_number: 503 * (request_number == 3)
        assert head + stream.read() == JSON_LINES
    assert len(server.requested_ranges) == 6  # four are dropped, and one gets the status 503
    assert bool(server.requested_ranges[1]) == (server_type != "no validator")


@pytest.mark.parametrize("server_type", SERVER_TYPES)
def test_a_file_that_changes_between_connections_is_rejected(server, server_type):
    vars(server).update(SERVER_TYPES[server_type])
    with open_url(f"{server.url}/a.jsonl") as stream:
        server.before_response = lambda number: (
            number == 2
            and vars(server).update(content=JSON_LINES.upper(), headers=dict.fromkeys(server.headers, '"2"'))
        )
        drop_after_first_read(server, stream)
        with pytest.raises(lmppl.InputError, match="changed on its server"):
            stream.read()


def test_only_a_stall_times_out_and_then_the_read_resumes(server, monkeypatch):
    default_timeout = http_stream.TIMEOUT
    assert default_timeout.total is None
    # Only the first request has the short timeout.
    server.before_response = lambda _: setattr(http_stream, "TIMEOUT", default_timeout)
    monkeypatch.setattr(http_stream, "TIMEOUT", aiohttp.ClientTimeout(total=None, sock_read=0.2))
    stall_ended = threading.Event()
    server.drop_offsets, server.after_response = [100_000], stall_ended.wait
    with open_url(f"{server.url}/a.jsonl") as stream:
        assert stream.read() == JSON_LINES
    stall_ended.set()
    assert len(server.requested_ranges) == 2


@pytest.mark.parametrize("content_encoding", [None, "gzip"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_gzip_is_decoded_once(server, name, content_encoding):
    if content_encoding or name.endswith(".gz"):
        server.content = gzip.compress(JSON_LINES)
    if content_encoding:
        server.headers["Content-Encoding"] = content_encoding
    server.drop_offsets = [70_000] * 4
    assert compute_fingerprint(f"{server.url}/{name}") == compute_fingerprint(RECORDS)


@pytest.mark.parametrize(
    ("status", "cause"), [(503, "HTTP status 503"), (403, "HTTP status 403"), (404, "not found")]
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_server_error_is_not_reported_as_corruption(server, monkeypatch, name, status, cause):
    monkeypatch.setattr("fsspec.config.conf", {"http": {"retries": 0}})
    server.before_response = lambda request_number: status
    with pytest.raises(lmppl.InputError, match=rf"^Can't read \S+ at byte [\d,]+ \({cause}\)") as error:
        compute_fingerprint(f"{server.url}/{name}?token=secret")
    assert "secret" not in str(error.value)


def test_parquet_needs_range_requests(server):
    server.content = pandas.DataFrame(RECORDS).to_parquet()
    server.drop_offsets = [100]
    assert compute_fingerprint(f"{server.url}/download", format="parquet") == compute_fingerprint(RECORDS)
    server.supports_ranges = False
    with pytest.raises(lmppl.InputError, match="does not support range requests"):
        compute_fingerprint(f"{server.url}/a.parquet")


def test_a_url_behind_a_local_cache_is_read(server):
    assert compute_fingerprint(f"simplecache::{server.url}/a.jsonl") == compute_fingerprint(RECORDS)


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("inner_url", "copy_count"),
    [
        ("zip://a.jsonl", 1),
        ("zip://more/b.jsonl.gz", 1),
        ("zip://more", 1),
        ("zip://**/*.jsonl*", 2),
        ("zip://", 2),
    ],
)
def test_members_of_a_zip_archive_are_read(saved, inner_url, copy_count):
    path = saved("z.zip", build_zip({"a.jsonl": JSON_LINES, "more/b.jsonl.gz": gzip.compress(JSON_LINES)}))
    assert compute_fingerprint(f"{inner_url}::{path}") == compute_fingerprint(RECORDS * copy_count)


def test_an_archive_stays_open_after_garbage_collection(saved):
    with open_url(f"zip://a.jsonl::{saved('z.zip', build_zip({'a.jsonl': JSON_LINES}))}") as stream:
        head = stream.read(10)
        gc.collect()
        assert head + stream.read() == JSON_LINES


def test_a_remote_zip_archive_and_a_tar_archive_are_read(server, saved, tmp_path):
    server.content = build_zip({"a.jsonl": JSON_LINES})
    with tarfile.open(tmp_path / "t.tar.gz", "w:gz") as archive:
        archive.add(saved("a.jsonl", JSON_LINES), "a.jsonl")
    urls = [f"zip://a.jsonl::{server.url}/z.zip", f"tar://a.jsonl::{tmp_path}/t.tar.gz"]
    assert set(map(compute_fingerprint, urls)) == {compute_fingerprint(RECORDS)}


def build_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(("scheme", "build_archive"), [("zip", build_zip), ("tar", build_tar)])
def test_a_changed_member_is_scored_again(saved, tmp_path, scheme, build_archive):
    for text in ("Rain", "Snow"):
        url = f"{scheme}://a.txt::{saved(f'a.{scheme}', build_archive({'a.txt': text.encode()}))}"
        assert compute_fingerprint(url, output=tmp_path / "out") == compute_fingerprint([text])
