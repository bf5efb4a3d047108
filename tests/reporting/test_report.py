"""Test that the report is complete and self-contained, and escapes user text."""

import csv
import io
import json
import re
from html.parser import HTMLParser
from unittest import mock

import pytest
import tiny

import lmppl
from lmppl.reporting import terminal
from lmppl.reporting.text_table import TextTable

MARKUP = '=<script>alert("x")</script> $a_b$ | \x1b[31m'
SCRIPTS = "猫在垫子上 हिन्दी 👩‍👩‍👧 <img src=x onerror=alert(1)>"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if re.search("src|href|^on", name)]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def output_directories(checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    records = [
        {"text": text, "kind": MARKUP if index % 2 else "plain"}
        for index, text in enumerate(tiny.SENTENCES[:40])
    ]
    common_settings = {
        "data": [
            {"name": MARKUP, "data": records},
            {"name": "scripts", "data": [{"text": SCRIPTS, "kind": 1}]},
        ]
    }
    common_settings |= {"group_by": "kind"}
    neural = {"model": checkpoint, "name": MARKUP, "window": 16, "stride": [4, 8, 16]}
    lmppl.run(common_settings | {"models": [neural], "output": directory / "neural"})
    (directory / "train.txt").write_text(tiny.TRAIN[:3000])
    baselines = {"models": ["ngram:1,2,3", {"model": "ngram:2", "name": "mle", "smoothing": "mle"}]}
    lmppl.run(
        common_settings | baselines,
        train=directory / "train.txt",
        tokenizer=str(checkpoint),
        output=directory / "ngrams",
    )
    return directory / "neural", directory / "ngrams"


def test_html_report_has_every_section_and_no_external_resources(cli, output_directories, tmp_path):
    assert cli("report", *output_directories, "-o", tmp_path / "a.html").status == 0
    html = (tmp_path / "a.html").read_text("utf-8")
    page = ParsedPage(html)
    for title in ("Comparison", "Difference from", "Sweep: stride", "Sweep: n-gram order", "Loss by context"):
        assert any(text.startswith(title) for text in page.texts), title
    assert {"Loss distribution over documents", "Most surprising", "Least surprising"} <= set(page.texts)
    assert not page.tags & {"script", "img", "iframe"}
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"url\((?!#)|\x1b|\ufffd", html)
    assert MARKUP.replace("\x1b", r"\x1b") in page.texts


def test_tokens_that_split_a_character_are_merged(tmp_path):
    lmppl.evaluate(tiny.Spy(), [SCRIPTS[:12], SCRIPTS[12:]], output=tmp_path)
    lmppl.write_report(tmp_path, tmp_path / "a.html")
    assert {"猫", "垫", "हि", "न्दी", "👩‍👩‍👧"} <= set(
        ParsedPage((tmp_path / "a.html").read_text("utf-8")).texts
    )


def test_stored_passages_have_the_extreme_losses(tmp_path):
    texts = [text for text in tiny.SENTENCES if 40 < len(text) < 80]
    rows = lmppl.evaluate(tiny.Spy(), texts, per="document", output=tmp_path).rows
    ranked = [row["document"] for row in sorted(rows, key=lambda row: row["perplexity"])]
    passages = json.loads(next(tmp_path.glob("details/*")).read_text())["passages"]
    assert [passage["document"] for passage in passages["least"]] == ranked[:5]
    assert ["".join(passage["texts"]) for passage in passages["most"]] == [
        texts[index] for index in ranked[:-6:-1]
    ]


def test_the_summary_as_csv_and_markdown(cli, output_directories, tmp_path):
    results = cli("report", *output_directories, "--json").results
    cli("report", *output_directories, "-o", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    corpus_rows = [row for row in rows if not row["group"]]
    assert [float(row["perplexity"]) for row in corpus_rows] == [
        float(result["perplexity"]) for result in results
    ]
    assert "Infinity" in [result["perplexity"] for result in results]
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    markdown = cli("report", *output_directories, "--markdown").out
    assert r"\<script\>" in markdown
    assert not re.search(r"(?<!\\)[<$]|\x1b", markdown)
    assert f" stride=4 | {results[0]['perplexity']:,.2f} | " in markdown


def test_a_result_shows_as_a_table_in_a_notebook():
    scorer = tiny.Spy()
    scorer.name = MARKUP
    result = lmppl.evaluate(scorer, tiny.SENTENCES)
    page = ParsedPage(result._repr_html_())
    assert ("table" in page.tags, "script" in page.tags) == (True, False)
    assert f"{result.perplexity:.2f}" in page.texts


def test_missing_summary_or_later_format_version_is_rejected(cli, tmp_path):
    assert "Pass a directory" in cli("report", tmp_path).err
    (tmp_path / "results.json").write_text('{"format_version": 99, "results": []}')
    assert "Upgrade" in cli("report", tmp_path).err


def test_the_page_shows_domains_documents_topics_and_settings(tmp_path):
    records = [{"text": text, "kind": "ab"[index % 2]} for index, text in enumerate(tiny.SENTENCES[:60])]
    lmppl.compare(["ngram:1,2,3", "lda:2"], records, train=tiny.SENTENCES, group_by="kind", output=tmp_path)
    lmppl.write_report(tmp_path, tmp_path / "a.html")
    texts = ParsedPage((tmp_path / "a.html").read_text("utf-8")).texts
    assert {"Perplexity by group", "macro average", "Group a", "Group b", "kneser-ney"} <= set(texts)
    assert sum(text.endswith(" ▼") for text in texts) == 6
    assert sum(f"{index}: {record['text'][:80]}" in texts for index, record in enumerate(records)) == 5
    assert sum("the" in text.split(", ") and text.count(", ") == 9 for text in texts) == 2


def test_the_summary_has_the_loss_by_context_for_truncated_documents(cli, checkpoint):
    command = ["score", "--text", tiny.TEST, "-m", checkpoint, "--max-document-tokens", 7]
    (result,) = cli(*command, "--json").results
    lines = cli(*command).out.partition(" by context length\n")[2].splitlines()[1:4]
    assert [line.split() for line in lines] == [
        [*context.split(), f"{row['cross_entropy']:.3f}", token_count]
        for context, token_count, row in zip(
            ["1", "2 to 3", "4 to 7"], "124", result["by_context"], strict=True
        )
    ]
    assert "by context length" not in cli(*command[:-2]).out


@pytest.mark.parametrize(("base", "unit", "loss"), [("e", "nats", "5.545"), ("2", "bits", "8.000")])
def test_group_tables_have_the_loss_in_the_unit_of_the_base(cli, tmp_path, base, unit, loss):
    (tmp_path / "a.csv").write_text("text,kind\nRain,a\nSnowfall,b\n")
    options = ["-m", "uniform", "--tokenizer", "byte", "--group-by", "kind", "--base", base, "--markdown"]
    table = cli("score", tmp_path / "a.csv", *options).out.partition("**uniform by group**\n\n")[2]
    header, _, *rows = table.splitlines()
    assert [header, *rows] == [
        f"| group | perplexity | {unit} | bits/byte | tokens |",
        f"| a | 256.00 | {loss} | 8.000 | 4 |",
        f"| b | 256.00 | {loss} | 8.000 | 8 |",
        f"| macro average | 256.00 | {loss} | - | 12 |",
    ]


def test_terminal_tables_and_notes_keep_long_names_intact():
    long_name = "runs/" + "long-name-" * 8
    rows = [["猫", "1.00", "7"], [long_name, "22.00", "1,000"], ["uniform", "3.00", "8"]]
    table = TextTable(
        "title", ["model", "perplexity", "tokens"], rows, "metrics", [f"Read {long_name} once."]
    )
    with mock.patch.object(terminal, "build_summary_tables", return_value=[table]):
        terminal.print_results([], out := io.StringIO(), use_color=False)
    assert out.getvalue().splitlines() == [
        "title",
        "model    perplexity  tokens",
        "猫             1.00       7",
        long_name,
        "              22.00   1,000",
        "uniform        3.00       8",
        "Read",
        f"  {long_name}",
        "  once.",
    ]


def test_the_summary_names_a_null_group_and_one_skipped_record(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "Rain", "kind": "a"}\n{"text": "Snow"}\n{"text"\n')
    options = ["-m", "uniform", "--tokenizer", "byte", "--group-by", "kind", "--skip-bad"]
    lines = cli("score", tmp_path / "a.jsonl", *options).out.splitlines()
    assert "uniform: 1 bad record skipped." in lines
    assert "(no value)         256.00  5.545      8.000       4" in lines


def test_the_divergence_table_distinguishes_a_reference_from_its_variant(cli, checkpoint):
    options = ["-m", checkpoint, "--reference", checkpoint, "--precision", "bfloat16"]
    lines = cli("score", "--text", "Rain falls.", *options).out.splitlines()
    assert f"KL divergence from {checkpoint} precision=float32, in nats per token" in lines
