"""End-to-end tests of the command line."""

import csv
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from unittest import mock

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from huggingface_hub import errors
from preloaded import CLI_SCRIPT, run_script

import lmppl
from lmppl.config.settings import Settings, format_flag
from lmppl.models.neural.loading.checkpoint import Checkpoint

REQUIRED_KEYS = {
    "model",
    "data",
    "measure",
    "perplexity",
    "cross_entropy",
    "base",
    "log_likelihood",
    "tokens",
}
REQUIRED_KEYS |= {"documents", "bytes", "words", "bits_per_byte", "word_perplexity", "perplexity_interval"}
REQUIRED_KEYS |= {"precision", "signature"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "test.txt").write_text(tiny.TEST)
    return tmp_path / "test.txt"


def test_json_has_an_entry_for_each_model_and_corpus(cli, checkpoint, text):
    outcome = cli(
        "score", text, "--text", "Rain.", "-m", checkpoint, "-m", "uniform", "--base", "2", "--json"
    )
    results = outcome.results
    assert [(r["model"], r["data"]) for r in results] == [
        (model, data) for model in (str(checkpoint), "uniform") for data in (str(text), "text")
    ]
    assert all(set(result) >= REQUIRED_KEYS for result in results)
    assert results[0]["log_likelihood"] == lmppl.evaluate(checkpoint, text).log_likelihood
    assert 2 ** results[2]["cross_entropy"] == pytest.approx(tiny.VOCABULARY) == results[2]["perplexity"]
    assert results[0]["tokens"] == results[2]["tokens"]


def test_a_redirected_run_prints_only_its_table(cli, checkpoint):
    outcome = cli("score", "-", "-m", checkpoint, "-m", "uniform", stdin=tiny.TEST, process=True)
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.count(f"{lmppl.evaluate(checkpoint, [tiny.TEST]).tokens:,}") == 2
    assert max(len(line) for line in outcome.out.splitlines() if str(checkpoint) not in line) <= 80
    assert "\x1b" not in outcome.out


def test_rows_print_as_json_lines_csv_or_text(cli, checkpoint, tmp_path):
    records = [{"id": "=1+1", "text": "Rain \x1b[2Jfalls."}, {"id": "b", "text": "@once"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = [
        "score",
        tmp_path / "a.jsonl",
        "-m",
        "uniform",
        "--tokenizer",
        checkpoint,
        "--keep",
        "id",
        "--per",
    ]
    rows = cli(*command, "document", "--json").rows
    assert [(row["document"], row["id"]) for row in rows] == [(0, "=1+1"), (1, "b")]
    assert all(row.keys() >= {"model", "data", "tokens", "log_likelihood", "perplexity"} for row in rows)
    cells = list(csv.DictReader(io.StringIO(cli(*command, "word", "--csv").out)))
    assert [(row["id"], row["text"]) for row in cells] == [
        ("'=1+1", "Rain"),
        ("'=1+1", r"\x1b[2Jfalls."),
        ("b", "'@once"),
    ]
    assert float(cells[0]["log_likelihood"]) < 0
    assert "\x1b" not in cli(*command, "word").out


def test_document_rows_end_with_their_group(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": "Rain", "tokens": name, "key": name}))
    command = ["score", "*.jsonl", "-m", "uniform", "--tokenizer", "byte", "--column", "text"]

    def read_rows(*arguments):
        return list(csv.reader(io.StringIO(cli(*command, "--per", "document", "--csv", *arguments).out)))

    for field, column in (
        ("file", ["file", "a.jsonl", "b.jsonl"]),
        ("tokens", ["input_tokens", "a", "b"]),
        ("key", ["key", "a", "b"]),
    ):
        expected = [[*row, cell] for row, cell in zip(read_rows(), column, strict=True)]
        assert read_rows("--group-by", field) == expected
        for _ in range(2):  # the second run reads the stored rows
            assert read_rows("--group-by", field, "-o", "out") == expected
    assert read_rows("--group-by", "file", "--keep", "file") == read_rows("--keep", "file")


@pytest.mark.parametrize("per", ["document", "token"])
def test_a_kept_field_named_key_is_stored_beside_the_evaluation_key(tmp_path, per):
    records, settings = [{"text": "R", "key": "a"}], {"tokenizer": "byte", "keep": ["key"], "per": per}
    for _ in range(2):  # the second run reads the stored rows
        (row,) = lmppl.evaluate("uniform", records, output=tmp_path, **settings).rows
        assert (row["key"], "input_key" in row) == ("a", False)
    (path,) = tmp_path.glob(f"{per}s/*.parquet")
    assert pq.read_table(path, columns=["key", "input_key"]).to_pylist() == [
        {"key": path.stem, "input_key": "a"}
    ]


def test_an_invalid_quantization_config_names_its_option(cli, checkpoint):
    model_kwargs = json.dumps(
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": "yes"}}
    )
    outcome = cli("score", "--text", "Rain", "-m", checkpoint, "--model-kwargs", model_kwargs)
    assert f"Can't load the quantization_config of --model-kwargs for {checkpoint}: " in outcome.err


def test_rows_name_their_model_if_a_glob_matches_several(cli, checkpoint, tmp_path):
    names = [str(shutil.copytree(checkpoint, tmp_path / f"checkpoint-{step}")) for step in (1, 2)]
    for pattern, expected in (("checkpoint-*", names), ("checkpoint-1", [None])):
        out = cli("score", "--text", "Rain", "-m", tmp_path / pattern, "--per", "document").out
        assert [row.get("model") for row in csv.DictReader(io.StringIO(out), delimiter="\t")] == expected


def test_terminal_output_colors_tokens_and_escapes_control_characters(cli, checkpoint):
    with mock.patch("lmppl.cli.output._should_use_color", return_value=True):
        out = cli("score", "--text", "猫\x1b]0;x\x07", "-m", checkpoint, "--per", "token").out
    assert "m猫\x1b[0m" in out
    assert "\x1b]" not in out
    assert "\x07" not in out


@pytest.fixture
def patch_hub_error(monkeypatch):
    def patch_downloads(error):
        for function in ("hf_hub_download", "get_hf_file_metadata"):
            monkeypatch.setattr(f"huggingface_hub.{function}", mock.Mock(side_effect=error))

    return patch_downloads


ARGUMENTS_BY_ERROR = {
    "Did you mean 'test.txt'": ["tesst.txt"],
    "No model 'unifrom'": ["test.txt", "-m", "unifrom"],
    "neither a directory nor a Hub id": ["test.txt", "-m", "./no/such/directory"],
    "name './checkpoint-*'": ["test.txt", "-m", "."],
    "list them in a job file": ["test.txt", "--window", "64,128"],
    "Use at most 256": ["test.txt", "--window", "257"],
    "exceeds the window": ["test.txt", "--window", "8", "--stride", "9"],
    "--window can't be 'x'": ["test.txt", "--window", "x"],
    "no text to score": ["test.txt", "empty.txt"],
    "text has no text": ["--text", ""],
    "There is no text": [],
    "'exact', 'fast'": ["test.txt", "--precision", "half"],
    "--masking does not apply": ["test.txt", "--masking", "original"],
    "--smoothing does not apply": ["test.txt", "--smoothing", "mle"],
    "--tokenizer does not apply": ["test.txt", "--tokenizer", "byte"],
    "not a token": ["test.txt", "--start-token", "<nope>"],
    "no field 'body'": ["test.txt", "--column", "body"],
    "Use --device cpu": ["test.txt", "--device", f"cuda:{torch.cuda.device_count()}"],
}


@pytest.mark.parametrize("message", ARGUMENTS_BY_ERROR)
def test_bad_input_gets_one_line_before_any_weights_load(
    cli, checkpoint, text, monkeypatch, patch_hub_error, message
):
    monkeypatch.chdir(text.parent)
    (text.parent / "empty.txt").touch()
    (text.parent / "checkpoint-1").mkdir()
    patch_hub_error(errors.RepositoryNotFoundError("404", response=mock.MagicMock()))
    with mock.patch.object(Checkpoint, "load") as load:
        outcome = cli("score", "-m", checkpoint, *ARGUMENTS_BY_ERROR[message])
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    load.assert_not_called()


@pytest.mark.parametrize("arguments", [["job.yaml", "-m", "uniform"], ["--model", "uniform"]])
def test_run_with_a_model_option_names_the_override(cli, arguments):
    outcome = cli("run", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err == (
        "lmppl: `lmppl run` has no -m. Override the job's models with 'models=[A, B]', "
        "or use `lmppl score DATA -m MODEL`.\n"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "score {} -m uniform --tokenizer byte",
        "score test.txt -m {}",
        "score test.txt -m {}.arpa",
        "score test.txt -m uniform --tokenizer {}",
        "score test.txt -m uniform --tokenizer {}.model",
        "score test.txt -m uniform --tokenizer byte -o {}",
        "score test.txt -m lda:2 --train test.txt --stop-words {}",
        "train ngram:2 test.txt -o {}",
        "report out -o {}",
    ],
)
def test_a_path_in_an_unknown_home_directory_is_rejected(cli, text, monkeypatch, arguments):
    monkeypatch.chdir(text.parent)
    words = arguments.format("~no-such-user/x").split()
    outcome, path = cli(*words), next(word for word in words if word.startswith("~"))
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err == (
        f"lmppl: Can't expand '{path}': '~no-such-user' is neither a user's home directory nor a file. "
        "Check the path.\n"
    )


def test_an_existing_file_may_start_with_a_tilde(cli, text, monkeypatch):
    monkeypatch.chdir(text.parent)
    text.rename("~test.txt")
    os.mkdir("~out")
    assert cli("score", "~test.txt", "-m", "uniform", "--tokenizer", "byte", "-o", "~out").status == 0
    assert (text.parent / "~out/results.json").is_file()


def test_hub_errors_are_reported_without_the_token(cli, monkeypatch, patch_hub_error):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    response = mock.MagicMock()
    errors_by_message = {
        "hf auth login": errors.GatedRepoError("403", response=response),
        "no revision 'v9'": errors.RevisionNotFoundError("404", response=response),
        "not cached": errors.LocalEntryNotFoundError("Connection refused"),
    }
    for message, error in errors_by_message.items():
        patch_hub_error(error)
        outcome = cli("score", "--text", "a", "-m", "org/model@v9")
        assert (outcome.status, message in outcome.err, "hf_secret" in outcome.err) == (2, True, False)


@pytest.fixture(scope="module")
def online_result(cli):
    (result,) = cli("score", "--text", "Rain", "--json", "-m", "EleutherAI/pythia-14m@main").results
    return result


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "HF_ENDPOINT"])
def test_a_cached_model_loads_when_the_hub_is_unreachable(online_result, monkeypatch, variable):
    # Both commands run in one new process, since huggingface_hub reads the variables on import.
    script = """
import contextlib, gc, sys, lmppl.cli
gc.disable()
for model, run in (("EleutherAI/pythia-14m@main", lmppl.cli.main), ("org/model", lmppl.cli.launch)):
    sys.argv[6:] = [model]
    with contextlib.suppress(SystemExit):
        run()
"""
    command = ["score", "--text", "Rain", "--json", "-m"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv(variable, address if variable == "HF_ENDPOINT" else "1")
        process = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    (offline,) = json.loads(process.stdout)["results"]
    assert re.fullmatch("lmppl: .*'org/model'.* not cached.*\n", process.stderr)
    assert offline["signature"] == online_result["signature"]
    assert offline["perplexity"] == pytest.approx(online_result["perplexity"], rel=0.01)


def test_custom_code_requires_trust_remote_code(cli, tmp_path):
    directory, marker = tiny.save_checkpoint(tmp_path / "custom"), tmp_path / "ran"
    (directory / "custom.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class CustomForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.CustomForCausalLM"}
    config = json.loads((directory / "config.json").read_text()) | {
        "model_type": "custom",
        "auto_map": classes,
    }
    (directory / "config.json").write_text(json.dumps(config))
    rejected = cli("score", "--text", "Rain", "-m", directory)
    assert (rejected.status, "--trust-remote-code" in rejected.err, marker.exists()) == (2, True, False)
    script = (
        f"import transformers.dynamic_module_utils as m\nm.HF_MODULES_CACHE = {str(tmp_path)!r}\n{CLI_SCRIPT}"
    )
    process = run_script(script, "score", "--text", "Rain", "-m", directory, "--trust-remote-code")
    assert (process.exitcode, marker.exists()) == (0, True)


def test_weights_that_would_run_code_are_not_unpickled(cli, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    directory = tiny.save_checkpoint(tmp_path / "pickled")
    (directory / "model.safetensors").unlink()
    torch.save({"weight": Marker()}, directory / "pytorch_model.bin")
    assert cli("score", "--text", "Rain", "-m", directory).status == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_closed_pipe_and_sigint_exit_without_a_traceback(checkpoint, tmp_path, interrupt):
    (tmp_path / "long.txt").write_text(tiny.TRAIN * 50)
    arguments = ["score", tmp_path / "long.txt", "-m", "uniform", "--tokenizer", checkpoint, "--per", "token"]
    with subprocess.Popen([sys.executable, "-m", "lmppl", *arguments], stdout=-1, stderr=-1) as process:
        process.stdout.readline()
        if interrupt:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == (130 if interrupt else 1)


def test_help_shows_every_setting(cli):
    out = cli("score", "--help").out
    assert all(format_flag(name) in out for name in Settings.model_fields)


def test_neither_help_nor_a_baseline_imports_torch(checkpoint, text):
    script = "import sys, lmppl.cli\ntry: lmppl.cli.main()\n"
    script += "except SystemExit as stop: print(stop.code, 'torch' in sys.modules)"
    baselines = ["-m", "uniform", "-m", "ngram:2", "--train", text, "--tokenizer", checkpoint]
    for arguments in (["--help"], ["score", text, *baselines]):
        completed = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert completed.stdout.endswith("0 False\n")


def test_json_on_stdin_requires_a_format(cli):
    score, records = ["score", "-", "-m", "uniform", "--tokenizer", "byte", "--json"], '{"text": "Rain."}\n'
    rejected = cli(*score, process=True, stdin=records)
    assert (rejected.status, "--format json" in rejected.err) == (2, True)
    for file_format, tokens in {"json": 5, "text": len(records)}.items():
        assert (
            cli(*score, "--format", file_format, process=True, stdin=records).results[0]["tokens"] == tokens
        )


@pytest.mark.parametrize("command", [[], ["score"], ["run"], ["report"], ["train"]])
def test_help_names_no_python_type(cli, command):
    outcome = cli(*command, "--help")
    assert (outcome.status, "Usage" in outcome.out) == (0, True)
    assert not any(type_name in outcome.out for type_name in ("<bool>", "list[", "<str>", "<path>"))
