"""Request the log-probabilities of prompts from `POST /v1/completions`, and validate the response."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmppl.errors import ModelError
from lmppl.models.remote.client import HttpClient
from lmppl.models.remote.dialects import Dialect
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.columns import Floats, Ints

CLAMPED_LOG_PROB = -9999.0  # what vLLM sends for -inf, which JSON can't represent


@dataclass(frozen=True)
class PromptScores:
    log_probs: list[Floats]  # for each prompt, one value per token; the first is NaN
    weight_version: Any  # SGLang's label of the weights that it used, or None


@dataclass(frozen=True)
class CompletionsEndpoint:
    client: HttpClient
    dialect: Dialect
    model_name: str  # in the dialect's syntax
    tokenizer: Tokenizer

    def request_scores(self, prompts: Sequence[Ints]) -> PromptScores:
        body = {
            "model": self.model_name,
            "prompt": [prompt.tolist() for prompt in prompts],
            "echo": True,
            "logprobs": self.dialect.logprobs,
            "max_tokens": self.dialect.max_tokens,
            "temperature": 1,
        }
        response = self.client.request_json("completions", body)
        try:
            echo_by_index = {choice["index"]: choice["logprobs"] for choice in response["choices"]}
            echoes = [echo_by_index[index] for index in range(len(prompts))]
            tokens = [list(echo["tokens"]) for echo in echoes]
            values = [np.array(list(echo["token_logprobs"]), float) for echo in echoes]
            weight_version = (response.get("metadata") or {}).get("weight_version")
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ModelError(
                f"{self.client.url} returned no log-probabilities for a prompt. "
                "Use vLLM or SGLang. For llama.cpp, name the GGUF file instead of the server."
            ) from None
        return PromptScores(list(map(self._extract_log_probs, prompts, tokens, values)), weight_version)

    def _extract_log_probs(self, prompt: Ints, tokens: list[Any], values: Floats) -> Floats:
        """Validate the echo of `prompt`, and return its values without that of any generated token."""
        echo_length, log_probs = len(prompt) + self.dialect.max_tokens, values[: len(prompt)]
        if values.shape != (echo_length,) or len(tokens) != echo_length or np.isnan(log_probs[1:]).any():
            returned_count = max(0, np.count_nonzero(~np.isnan(values)) - self.dialect.max_tokens)
            raise ModelError(
                f"{self.client.url} gave {returned_count:,} log-probabilities for a prompt with "
                f"{len(prompt) - 1:,} targets. Check that it neither truncates prompts nor adds tokens."
            )
        self._validate_tokens(prompt, tokens[: len(prompt)])
        return np.where(log_probs == CLAMPED_LOG_PROB, -np.inf, log_probs)

    def _validate_tokens(self, prompt: Ints, echoed_tokens: Sequence[Any]) -> None:
        """Compare only alphanumeric tokens: servers render partial characters and special tokens differently."""
        tokenizer, follows_partial_char = self.tokenizer, False
        last_id = tokenizer.vocab_size - 1  # SGLang scores this id correctly, but echoes it as the id 0
        for token_id, text in zip(prompt.tolist(), map(str, echoed_tokens), strict=True):
            token_bytes = tokenizer.token_bytes.get_bytes(token_id)
            if (
                token_bytes.strip().isalnum()
                and not follows_partial_char
                and token_id != last_id
                and text.strip()
                not in (token_bytes.decode().strip(), tokenizer.id_to_token(token_id), f"token_id:{token_id}")
            ):
                raise ModelError(
                    f"{self.client.url} decodes the id {token_id} as {self.client.quote_text(text)[:40]!r}, but "
                    f"{tokenizer.name} as {token_bytes.decode().strip()!r}. Name the served model's own --tokenizer."
                )
            follows_partial_char = not token_bytes.isascii()
