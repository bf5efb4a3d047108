"""WET files: each page is a document, and no WARC header is scored."""

import gzip
import math

import pytest
from warcio.archiveiterator import ArchiveIterator

import lmppl
from lmppl.utils.file_io import open_atomic_writer, open_bytes

PAGES = ["low tide", "猫 café\nWARC/1.0\n\nhigh tide\n", "", "tide " * 5000]


def create_record(number, body, record_type="conversion"):
    body = body.encode() if isinstance(body, str) else body
    headers = [
        "WARC/1.0",
        f"WARC-Type: {record_type}",
        f"WARC-Target-URI: http://example.org/{number}",
        f"WARC-Record-ID: <urn:uuid:{number}>",
        f"WARC-Identified-Content-Language:  {'eng' if number % 2 else 'fra'}",
        f"Content-Length: {len(body)}",
    ]
    return "\r\n".join([*headers, "", ""]).encode() + body + b"\r\n\r\n"


RECORDS = [create_record(0, "Software-Info: x", "warcinfo"), *map(create_record, range(1, 5), PAGES)]
WET = b"".join(RECORDS)


def score_bytes(data, **options):
    return lmppl.evaluate("uniform", data, tokenizer="byte", **options)


def test_two_pages_have_the_likelihood_of_their_words(saved):
    path = saved("a.warc.wet.gz", b"".join(gzip.compress(create_record(n, "low tide")) for n in (1, 2)))
    result = lmppl.evaluate("uniform", path, train=["low tide"])
    assert (result.documents, result.tokens, result.log_likelihood) == (2, 6, pytest.approx(-6 * math.log(4)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.warc.wet", WET),
        ("a.warc.wet.gz", b"".join(map(gzip.compress, RECORDS))),
        ("a.wet.gz", gzip.compress(WET)),
        ("a.wet", b"".join(create_record(1, page.replace("\n", "\r\n")) for page in PAGES)),
    ],
    ids=range(4),
)
def test_each_page_is_a_document(saved, name, content):
    path = saved(name, content)
    assert score_bytes(path).signature == score_bytes(path.parent).signature == score_bytes(PAGES).signature


def test_headers_are_fields(saved):
    result = score_bytes(
        saved("a.wet", WET), per="document", keep=["url", "headers.warc-type"], group_by="language"
    )
    assert [(row["url"], row["headers.warc-type"]) for row in result.rows] == [
        (f"http://example.org/{number}", "conversion") for number in range(1, 5)
    ]
    assert [(group["group"], group["documents"]) for group in result.groups] == [("eng", 2), ("fra", 2)]


def test_an_invalid_byte_invalidates_only_its_page(saved):
    path = saved("a.wet", WET + create_record(5, b"caf\xe9") + RECORDS[1])
    with pytest.raises(lmppl.InputError, match=r"page 5: character 3 .*--skip-bad"):
        score_bytes(path)
    result = score_bytes(path, skip_bad=True)
    assert (result.documents, result.skipped_records) == (5, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", WET, "looks like WARC. Add --format wet"),
        ("a.wet", gzip.compress(WET), "does not begin with a WARC record"),
        ("a.wet", WET[:-10], "truncated or corrupt in WARC record 5"),
        ("a.wet", WET + RECORDS[1][:40], "truncated or corrupt in WARC record 6"),
        ("a.wet", WET + b"WAR", "truncated or corrupt in WARC record 6"),
        ("a.wet", WET.replace(b"Length: 8", b"Length: 3"), "truncated or corrupt in WARC record 2"),
        ("a.wet.gz", gzip.compress(WET)[:-20], "a.wet.gz is corrupt or truncated"),
        ("a.warc", create_record(1, "HTTP/1.1 200 OK\r\n\r\n<p>", "response"), "type 'response'.*WET files"),
    ],
    ids=range(8),
)
def test_an_invalid_file_is_an_error(saved, name, content, message):
    with pytest.raises(lmppl.InputError, match=message):
        score_bytes(saved(name, content))


@pytest.mark.parametrize("name", ["a.wet", "a.warc.wet.gz", "a.wet.zst"])
def test_filter_copies_the_bytes_of_each_kept_page(saved, tmp_path, name):
    records = [
        *RECORDS,
        create_record(5, b"caf\xe9"),
        create_record(6, "low\r\ntide"),
        create_record(7, "tide low"),
    ]
    with open_atomic_writer(tmp_path / name) as file:
        file.write(b"".join(records))
    options = {"train": ["low tide"] * 3, "tokenizer": "byte", "max_perplexity": 3, "skip_bad": True}
    result = lmppl.filter("ngram:3", tmp_path / name, tmp_path / "out", **options)
    with open_bytes(tmp_path / "out" / name) as file:
        assert (file.read(), result.kept) == (records[0] + records[1], 1)
    if not name.endswith(".zst"):
        with (tmp_path / "out" / name).open("rb") as file:
            assert [record.rec_type for record in ArchiveIterator(file)] == ["warcinfo", "conversion"]


def test_filter_selects_pages_by_index_and_needs_a_selection(saved, tmp_path):
    records = [create_record(number, "low tide" if number % 3 else "xq zzj") for number in range(9)]
    path, options = saved("a.wet", b"".join(records)), {"train": ["low tide"], "tokenizer": "byte"}
    lmppl.filter("ngram:2", path, tmp_path / "out", highest=0.34, **options)
    assert (tmp_path / "out/a.wet").read_bytes() == b"".join(records[::3])
    with pytest.raises(lmppl.InputError, match="A WET file has no fields to add scores to"):
        lmppl.filter("ngram:2", path, tmp_path / "out", **options)
    assert lmppl.filter("ngram:2", path, tmp_path / "trial", limit=2, **options).kept == 2
