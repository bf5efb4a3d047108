"""Score windows on a server: send token ids as prompts, and read back their log-probabilities."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from lmppl.config.settings import SettingError, Settings
from lmppl.data.documents import Document, TextSegment
from lmppl.errors import InputError, ModelError
from lmppl.models.base import Identity, Scorer, ScoringSession, TokenScores
from lmppl.models.remote.client import API_KEY_VARIABLE, HttpClient, RequestRejectedError
from lmppl.models.remote.completions import CompletionsEndpoint
from lmppl.models.remote.dialects import Dialect, fetch_model_card, get_candidate_dialects
from lmppl.models.remote.fingerprint import PROBE_TEXT, WeightsFingerprint, WeightsVerifier
from lmppl.models.training_cache import TrainingCache
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.columns import Ints
from lmppl.windowing.chunks import Chunk

MAX_CONCURRENT_REQUESTS = 16
BATCH_TOKENS = 2048  # per request
PromptWindow = tuple[Ints, Ints, Ints]  # prompt ids, target positions in them, target indices in the chunk


class RemoteScorer(Scorer):
    is_resumable = True
    supported_settings = Scorer.supported_settings | {"batch_tokens", "chat_template"}

    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.url, _, requested_name = name.partition("#")
        with closing(HttpClient(self.url)) as client:
            self._card = fetch_model_card(client, unquote(requested_name))
            self._dialect, self._fingerprint = self._probe_server(client)
            if self._card.base_id:
                self._reject_ignored_adapter(client, self._card.base_id)
        self.max_context_length = self._dialect.get_max_context_length(self._card)

    def identity(self) -> Identity:
        return {"revision": self._fingerprint.compute_revision(self._card.id)}

    def refresh_snapshot(self) -> Scorer:
        """Return a new scorer if the server's weights have changed since this one was created."""
        current = RemoteScorer(self.name, self.tokenizer)
        current.settings = self.settings
        return self if self._fingerprint.matches_fingerprint(current._fingerprint) else current

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
        with closing(HttpClient(self.url)) as client:
            verifier = WeightsVerifier(self._create_endpoint(client, self._dialect), self._fingerprint)
            try:
                yield RemoteSession(self, verifier, pool, settings.batch_tokens or BATCH_TOKENS)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the fingerprint instead of the name: on a noisy server, a worker would measure another revision."""
        return object.__reduce_ex__(self, protocol)

    def _create_endpoint(self, client: HttpClient, dialect: Dialect) -> CompletionsEndpoint:
        return CompletionsEndpoint(client, dialect, dialect.format_model_name(self._card), self.tokenizer)

    def _probe_server(self, client: HttpClient) -> tuple[Dialect, WeightsFingerprint]:
        """Return the first candidate dialect that the server accepts, and the fingerprint of its weights."""
        sentence_ids = self.tokenizer.encode([TextSegment(Document(""), PROBE_TEXT)]).ids
        errors = []
        for dialect in get_candidate_dialects(self._card):
            probe_ids = sentence_ids[: dialect.get_max_context_length(self._card)]
            try:
                endpoint = self._create_endpoint(client, dialect)
                return dialect, WeightsFingerprint.from_server(endpoint, probe_ids)
            except ModelError as error:
                errors.append(error)
        # The server rejects a request in another dialect, so any other error is the informative one.
        raise min(errors, key=lambda error: isinstance(error, RequestRejectedError))

    def _reject_ignored_adapter(self, client: HttpClient, base_id: str) -> None:
        base_endpoint = replace(self._create_endpoint(client, self._dialect), model_name=base_id)
        try:
            (base_log_probs,) = base_endpoint.request_scores([self._fingerprint.probe_ids]).log_probs
        except RequestRejectedError:  # a gateway may expose only the adapter
            return
        if self._fingerprint.compute_distance(base_log_probs) == 0:
            raise ModelError(
                f"{self.url} gives the adapter {self._card.id} exactly the scores of its base model. Check that "
                f"the server has loaded the adapter's weights. For an untrained adapter, name #{base_id} instead."
            )


class RemoteSession(ScoringSession):
    precision = "served"

    def __init__(
        self, scorer: RemoteScorer, verifier: WeightsVerifier, pool: ThreadPoolExecutor, batch_tokens: int
    ) -> None:
        super().__init__(scorer, scorer.identity())
        self._verifier, self._pool, self._batch_tokens = verifier, pool, batch_tokens

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        batches: list[list[PromptWindow]] = []
        remaining_tokens = 0
        for inputs, logit_indices, token_indices in chunk.iter_causal_windows():
            prompt = np.append(inputs[: logit_indices[-1] + 1], chunk.tokens.id[token_indices[-1]])
            if len(prompt) > remaining_tokens:
                batches.append([])
                remaining_tokens = self._batch_tokens
            batches[-1].append((prompt, logit_indices + 1, token_indices))
            remaining_tokens -= len(prompt)
        return _iter_completed_scores([self._pool.submit(self._score_batch, batch) for batch in batches])

    def _score_batch(self, windows: list[PromptWindow]) -> list[TokenScores]:
        log_probs = self._verifier.request_verified_scores([prompt for prompt, _, _ in windows])
        return [
            TokenScores(token_indices, values[target_positions])
            for (_, target_positions, token_indices), values in zip(windows, log_probs, strict=True)
        ]


def _iter_completed_scores(futures: list[Future[list[TokenScores]]]) -> Iterator[TokenScores]:
    """Yield in the order of completion, so that a stalled request keeps no finished batch out of the journal."""
    for future in as_completed(futures):
        yield from future.result()


def _validate_url(url: str) -> None:
    """Reject a malformed `url`, or one that may hold a credential. No message quotes it."""
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0  # `port` raises unless it is a valid number
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("The server's URL has an invalid host or port. Use the form http://HOST:PORT/v1.")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "A server's URL is printed and stored, so it can't have a password or a query. "
            f"Put the key in {API_KEY_VARIABLE} instead."
        )


def create_remote_scorer(name: str, settings: Settings, cache: TrainingCache) -> RemoteScorer:
    _validate_url(name)
    from lmppl.models.neural.loading.tokenizers import resolve_tokenizer, wrap_tokenizer

    if (tokenizer := resolve_tokenizer(settings, has_model_tokenizer=False)) is None:
        raise SettingError(
            "tokenizer", f"{name} is a server. Name its model's Hub id or directory with --tokenizer."
        )
    return RemoteScorer(name, wrap_tokenizer(tokenizer, chat_template_file=settings.chat_template))
