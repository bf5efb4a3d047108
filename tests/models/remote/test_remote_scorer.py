"""The remote scorer, against mocks of vLLM and SGLang with injected errors."""

import html
import json
import math
import pickle
import signal
import threading
import time
from unittest import mock
from urllib.parse import quote

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from mock_servers import ADAPTER_NAME, API_KEY, BASE_NAME, MockSglang, MockVllm, run_server

import lmppl
from lmppl.data.documents import Document, TextSegment
from lmppl.models.remote.client import HttpClient
from lmppl.models.remote.fingerprint import PROBE_TEXT
from lmppl.utils import retries
from lmppl.utils.hashing import hash_values

TEXTS = [tiny.TEST[:900] + " 猫é", *tiny.SENTENCES[:8]]
PROBE_REQUEST_COUNT = 3  # when a scorer is created
MAX_WINDOWS = {MockVllm: 64, MockSglang: 58}
parametrize_servers = pytest.mark.parametrize("server", MAX_WINDOWS, indirect=True)


@pytest.fixture
def server(request, monkeypatch):
    monkeypatch.setenv("LMPPL_API_KEY", API_KEY)
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0,) * 6)
    with run_server(getattr(request, "param", MockVllm)()) as running_server:
        yield running_server


@pytest.fixture
def evaluate(server, checkpoint):
    def evaluate_served_model(model_name=BASE_NAME, data=TEXTS, **settings):
        return lmppl.evaluate(f"{server.url}#{model_name}", data, tokenizer=checkpoint, **settings)

    return evaluate_served_model


def compute_local_log_likelihood(model, data=TEXTS, **settings):
    result = lmppl.evaluate(model, data, tokenizer=tiny.create_tokenizer(), **settings)
    return pytest.approx(result.log_likelihood, rel=1e-6)


def create_updated_model(step_size):
    """Return the served model after a small update of its weights."""
    model = tiny.create_model()
    with torch.no_grad():
        model.lm_head.weight.add_(torch.randn_like(model.lm_head.weight) * step_size)
    return model


@parametrize_servers
@pytest.mark.parametrize("settings", [{}, {"window": 9, "stride": 4, "eos": True}, {"bos": "none"}])
def test_scores_match_the_local_model_despite_transient_errors(server, checkpoint, settings):
    server.inject_status = lambda number: {2: 429, 3: 503, 7: -1}.get(number, 0)
    local, served = lmppl.compare(
        [checkpoint, server.url], TEXTS, tokenizer=checkpoint, per="token", batch_tokens=300, **settings
    )
    assert [row["log_likelihood"] for row in served.rows] == [
        pytest.approx(row["log_likelihood"], abs=3e-5) for row in local.rows
    ]
    assert served.resolved["window"] == settings.get("window", MAX_WINDOWS[type(server)])
    assert served.comparison["unit"] == "cross_entropy"


@parametrize_servers
@pytest.mark.parametrize("is_behind_gateway", [False, True])
def test_an_adapter_has_its_own_scores_and_the_window_of_its_base(server, evaluate, is_behind_gateway):
    server.adapters[ADAPTER_NAME], window = tiny.create_model(seed=1), MAX_WINDOWS[type(server)]
    if is_behind_gateway:
        server.owner = "local"
    expected = compute_local_log_likelihood(server.adapters[ADAPTER_NAME], window=window)
    for name in (ADAPTER_NAME, f"{BASE_NAME}:{ADAPTER_NAME}"):
        result = evaluate(name)
        assert (result.log_likelihood, result.resolved["window"]) == (expected, window)
    assert evaluate().log_likelihood == compute_local_log_likelihood(server.model, window=window)


def test_an_adapter_that_the_server_ignores_is_rejected(server, evaluate):
    server.adapters[ADAPTER_NAME] = server.model
    with pytest.raises(lmppl.InputError, match="exactly the scores of its base"):
        evaluate(ADAPTER_NAME)


@parametrize_servers
def test_the_last_id_of_the_vocabulary_is_scored(server, evaluate):
    text = "The" + server.tokenizer.decode([tiny.VOCABULARY - 1]) + " the"
    data = [{"input_ids": [7, tiny.VOCABULARY - 1, 9]}]
    assert text.replace(" ", "").isalpha()  # so the client would compare its echo
    assert evaluate(data=data).log_likelihood == compute_local_log_likelihood(server.model, data)


def test_a_clamped_value_is_a_zero_probability_token(server, evaluate):
    server.impossible_ids = server.tokenizer.encode(" the")  # which is also in the probe
    result = evaluate(data=["Over the river and the hill"])
    assert (result.perplexity, result.zero_probability_tokens) == (math.inf, 2)


def test_the_revision_is_that_of_released_versions(server, checkpoint):
    scorer = lmppl.load(server.url, tokenizer=checkpoint)
    probe_ids = scorer.tokenizer.encode([TextSegment(Document(""), PROBE_TEXT)]).ids.tolist()
    log_probs = torch.tensor(server.compute_log_probs(server.model, probe_ids), dtype=torch.float64).numpy()
    assert scorer.identity() == {"revision": hash_values([BASE_NAME, log_probs.round(4)])}


INJECTED_ERRORS = {
    "returned no log-probabilities for a prompt": {"edit_echo": lambda echo: {"content": []}},
    "For llama.cpp": {"edit_echo": lambda echo: None},
    "neither truncates prompts": {"edit_echo": lambda echo: {key: echo[key][:-1] for key in echo}},
    "nor adds tokens": {"edit_echo": lambda echo: {key: echo[key][:1] + echo[key] for key in echo}},
    "for a prompt with": {
        "edit_echo": lambda echo: echo | {"token_logprobs": [None] * 2 + echo["token_logprobs"][2:]}
    },
    "own --tokenizer": {"edit_echo": lambda echo: echo | {"tokens": echo["tokens"][::-1]}},
    "is unavailable (503": {"inject_status": lambda number: 503},
    "rejected the request (400": {"inject_status": lambda number: 400},
    "rejected the request (307": {"inject_status": lambda number: 307},
    "It has tiny, tuned": {"adapters": {ADAPTER_NAME: None}},
    "lists no models": {"list_cards": list},
    "its replicas serve one model": {"noise": 5.0},
}
STATUS_AND_REQUEST_COUNT = {  # any other error gives exit status 2 after one request for scores
    "is unavailable (503": (1, 7),
    "It has tiny, tuned": (2, 0),
    "lists no models": (2, 0),
    "its replicas serve one model": (2, PROBE_REQUEST_COUNT),
}


@parametrize_servers
@pytest.mark.parametrize("message", INJECTED_ERRORS)
def test_an_error_names_its_cause_and_omits_the_api_key(cli, server, checkpoint, message):
    vars(server).update(INJECTED_ERRORS[message])
    outcome = cli("score", "--text", "Rain", "-m", server.url, "--tokenizer", checkpoint)
    assert (message in outcome.err, "SECRET" in outcome.err) == (True, False)
    assert (outcome.status, server.request_count) == STATUS_AND_REQUEST_COUNT.get(message, (2, 1))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        *(
            (url, "invalid host or port")
            for url in ("http://127.0.0.1:SECRET/v1", "http://[::1/v1", "http:///v1")
        ),
        *(
            (url, "a password or a query")
            for url in ("http://me:SECRET@127.0.0.1/v1", "http://127.0.0.1/v1?key=SECRET")
        ),
    ],
)
def test_an_invalid_url_is_rejected_before_any_request(cli, checkpoint, url, message):
    with mock.patch("lmppl.models.remote.scorer.HttpClient") as client_class:
        outcome = cli("score", "--text", "Rain", "-m", url, "--tokenizer", checkpoint)
    client_class.assert_not_called()
    assert (outcome.status, message in outcome.err, "SECRET" in outcome.err) == (2, True, False)


@parametrize_servers
def test_a_wrong_tokenizer_is_reported_behind_a_gateway(server, evaluate):
    server.owner, server.edit_echo = "local", INJECTED_ERRORS["own --tokenizer"]["edit_echo"]
    with pytest.raises(lmppl.InputError, match="own --tokenizer"):
        evaluate()


ESCAPE_FUNCTIONS = [
    str,
    repr,
    html.escape,
    lambda text: quote(text, safe=""),
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: json.dumps(json.dumps(text).replace("/", "\\/")),
    lambda text: "".join(f"\\u{ord(char):04X}" for char in text),
]


@given(st.text("az09/+=&<\"'\\%-", max_size=8), st.sampled_from(ESCAPE_FUNCTIONS), st.integers(0, 200))
def test_an_escaped_key_is_redacted(infix, escape, offset):
    client = HttpClient.__new__(HttpClient)
    client._key = f"QQ{infix}QQ"
    quoted = client.quote_text("x" * offset + escape(client._key))
    assert set(quoted) <= set("x*'\"\\")


def test_a_run_resumes_stores_no_key_and_is_not_reused_for_other_weights(
    cli, server, checkpoint, saved, tmp_path, monkeypatch
):
    command = ["score", saved("a.txt", tiny.TRAIN[:6000]), "-m", server.url, "--tokenizer", checkpoint]
    command += ["--json", "--batch-tokens", 100]
    (expected,), token_count, request_count = cli(*command).results, server.token_count, server.request_count
    server.request_count, server.inject_status = 0, lambda number: 503 * (number > 0.8 * request_count)
    assert cli(*command, "-o", tmp_path / "out").status == 1
    server.token_count, server.inject_status = 0, lambda number: 0
    (actual,) = cli(*command, "-o", tmp_path / "out").results
    assert actual["log_likelihood"] == pytest.approx(expected["log_likelihood"])
    assert server.token_count < 0.8 * token_count
    assert not any(API_KEY.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    server.model = tiny.create_model(seed=1)
    assert cli(*command, "-o", tmp_path / "out").results[0]["log_likelihood"] != actual["log_likelihood"]
    monkeypatch.delenv("LMPPL_API_KEY")
    assert "Set LMPPL_API_KEY" in cli(*command).err


@pytest.mark.parametrize(("step_size", "noise"), [(0.3, 0), (0.002, 0), (0.01, 1e-3)])
def test_no_score_of_swapped_weights_is_stored(server, evaluate, tmp_path, step_size, noise):
    original_model, updated_model, server.noise = server.model, create_updated_model(step_size), noise

    def swap_weights(request_number):
        if request_number == PROBE_REQUEST_COUNT + 4:
            server.model = updated_model

    server.inject_status = swap_weights
    with pytest.raises(lmppl.InputError, match="changed during the run"):
        evaluate(output=tmp_path, batch_tokens=64)
    assert not list(tmp_path.glob("details/*"))
    server.model, server.noise = original_model, 0
    actual = evaluate(output=tmp_path).log_likelihood
    assert actual == compute_local_log_likelihood(original_model, window=64)


def test_weights_swapped_during_the_first_probe_get_a_revision_of_their_own(server, checkpoint):
    expected, updated_model = lmppl.load(server.url, tokenizer=checkpoint), create_updated_model(0.002)
    server.inject_status = lambda number: (
        number == PROBE_REQUEST_COUNT + 2 and setattr(server, "model", updated_model)
    )
    assert lmppl.load(server.url, tokenizer=checkpoint).identity() != expected.identity()


@pytest.mark.parametrize("server", [MockSglang], indirect=True)
def test_a_new_weight_version_stops_the_run(server, evaluate):
    server.inject_status = lambda number: (
        number > PROBE_REQUEST_COUNT and setattr(server, "weight_version", "2")
    )
    with pytest.raises(lmppl.InputError, match="changed during the run"):
        evaluate()


def test_a_loaded_scorer_follows_an_update_between_evaluations(server, checkpoint, tmp_path):
    scorer = pickle.loads(pickle.dumps(lmppl.load(server.url, tokenizer=checkpoint, window=32)))
    before = lmppl.evaluate(scorer, TEXTS, output=tmp_path)
    server.model = create_updated_model(0.01)
    after = lmppl.evaluate(scorer, TEXTS, output=tmp_path)
    assert after.log_likelihood == compute_local_log_likelihood(server.model, window=32)
    assert after.signature != before.signature


def test_noise_that_appears_only_under_load_is_tolerated(server, evaluate):
    server.inject_status = lambda number: number > PROBE_REQUEST_COUNT and setattr(server, "noise", 0.05)
    expected = lmppl.evaluate(server.model, TEXTS, tokenizer=server.tokenizer, window=64).cross_entropy()
    assert evaluate(batch_tokens=64).cross_entropy() == pytest.approx(expected + 0.025, abs=0.01)


def test_workers_accept_a_noisy_server(server, evaluate):
    server.noise = 1e-3
    expected = lmppl.evaluate(server.model, TEXTS, tokenizer=server.tokenizer, window=64).cross_entropy()
    assert evaluate(workers=2).cross_entropy() == pytest.approx(expected, abs=1e-3)


def test_an_interrupt_aborts_stalled_requests_and_keeps_finished_ones(server, evaluate, tmp_path):
    stall_ended, main_thread = threading.Event(), threading.current_thread()

    def stall_first_request(request_number):
        if request_number == PROBE_REQUEST_COUNT + 1:
            while not list(tmp_path.glob("work/*/[!.]*.npz")):
                time.sleep(0.01)
            signal.pthread_kill(main_thread.ident, signal.SIGINT)
            stall_ended.wait()

    server.inject_status, initial_threads = stall_first_request, set(threading.enumerate())
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("lmppl.storage.journal.COMMIT_SECONDS", 0)
            evaluate(output=tmp_path, batch_tokens=64)
        # The interpreter joins these at exit.
        for thread in set(threading.enumerate()) - initial_threads:
            if not thread.daemon:
                thread.join(60)
                assert not thread.is_alive()
    finally:
        stall_ended.set()
