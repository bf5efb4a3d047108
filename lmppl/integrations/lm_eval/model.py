"""An lm-eval model that scores log-likelihood requests as token ids, on lmppl's pipeline."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jinja2
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

# Importing `lm_eval.models` also registers the built-in models, which lm-eval does only if its registry is empty.
from lm_eval.models.utils import resolve_max_length

from lmppl.config.settings import DataSettings, SettingError, Settings
from lmppl.data.corpus import Corpus
from lmppl.errors import InputError
from lmppl.integrations.lm_eval.arguments import translate_arguments
from lmppl.integrations.lm_eval.encoding import EncodedRequest, RequestEncoder
from lmppl.metrics.result import Result
from lmppl.metrics.tables import ColumnTable
from lmppl.models.base import Scorer
from lmppl.models.neural.loading.tokenizers import resolve_tokenizer
from lmppl.models.neural.scorer import NeuralScorer
from lmppl.models.registry import create_scorer, find_loader
from lmppl.pipeline.evaluation import Evaluation, reject_unsupported_settings, resolve_settings
from lmppl.pipeline.evaluation_runner import run_evaluation
from lmppl.utils.hashing import compute_short_hash
from lmppl.version import __version__

MODEL_NAME = "lmppl"

Response = tuple[float, bool]  # the log-likelihood, and whether each target is the model's argmax


@register_model(MODEL_NAME)
class LmpplLM(LM):
    """A replacement for lm-eval's `hf` model in log-likelihood tasks.

    `pretrained` is a causal model, given as to `lmppl.evaluate`. The other named parameters are those of `hf`.
    `arguments` may hold `dtype`, `tokenizer` and lmppl's computation settings, such as `precision`.

    >>> model = LmpplLM(pretrained="openai-community/gpt2")  # doctest: +SKIP
    >>> lm_eval.simple_evaluate(model, tasks=["hellaswag"])  # doctest: +SKIP
    """

    def __init__(
        self,
        pretrained: Any = None,
        max_length: int | None = None,
        *,
        revision: str | int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        if enable_thinking:
            raise InputError(
                "enable_thinking=True needs generation, which lmppl does not do. Use --model hf."
            )
        self.chat_template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self.chat_template_args["enable_thinking"] = enable_thinking
        self._settings = translate_arguments(arguments)
        if "tokenizer" in self._settings:  # as in `hf`, even a name replaces the checkpoint's tokenizer
            self._settings["tokenizer"] = resolve_tokenizer(
                Settings.parse(self._settings), has_model_tokenizer=False
            )
        self.scorer = _create_causal_scorer(pretrained, revision, self._settings | {"window": max_length})
        self.tokenizer: Any = self.scorer.transformers_tokenizer
        self.max_length = self._choose_max_length(max_length)
        tokenizer = self.scorer.objective.tokenizer
        self.chat_template_args.setdefault("chat_template", tokenizer.chat_template)
        prefix_id = tokenizer.select_bos_id("bos-or-eos") if prefix_token_id is None else prefix_token_id
        prefix_text = None if prefix_id is None else self.tokenizer.decode(prefix_id)
        self._encoder = RequestEncoder(tokenizer, prefix_id, prefix_text, add_bos_token)
        self._result: Result | None = None

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Response]:
        """Score each (context, continuation) pair."""
        _reject_pending_generation()
        pairs = [request.args for request in requests]

        def cache_response(index: int, response: Response) -> None:
            self.cache_hook.add_partial("loglikelihood", pairs[index], response)

        return self._score_requests(
            self._encoder.encode_pairs(pairs, self.max_length), cache_response, disable_tqdm
        )

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Score each text completely, in disjoint windows of `max_length` tokens."""
        _reject_pending_generation()
        texts = [request.args[0] for request in requests]

        def cache_response(index: int, response: Response) -> None:
            self.cache_hook.add_partial("loglikelihood_rolling", (texts[index],), response[0])

        responses = self._score_requests(self._encoder.encode_documents(texts), cache_response, disable_tqdm)
        return [log_likelihood for log_likelihood, _ in responses]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> NoReturn:
        _reject_generation(requests)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Render `chat_history`. As in `hf`, retry without system messages if the template rejects it."""
        if not self.chat_template():
            raise InputError(
                f"{self.scorer.name} has no chat template. "
                "Add the argument chat_template=FILE, or drop --apply_chat_template."
            )

        def render_messages(messages: list[dict[str, str]]) -> str:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self.chat_template_args,
            )

        try:
            return render_messages(chat_history)
        except jinja2.TemplateError:
            logging.getLogger("lmppl").warning("The chat template fails, so system messages are dropped.")
            return render_messages([message for message in chat_history if message["role"] != "system"])

    def chat_template(self, chat_template: bool | str = False) -> str:
        """Return the template that `apply_chat_template` renders, which lm-eval stores with its results."""
        return self.chat_template_args["chat_template"]

    def get_model_info(self) -> dict[str, Any]:
        """Return the keys that lm-eval adds to the config in its results."""
        info: dict[str, Any] = {"lmppl_version": __version__}
        if result := self._result:
            info |= {
                "model_dtype": result.precision,
                "lmppl_signature": result.signature,
                "lmppl_notes": result.notes,
            }
        return info

    @property
    def tokenizer_name(self) -> str:
        """The key under which lm-eval caches requests that a chat template has rendered."""
        return f"lmppl-{compute_short_hash(repr([self.scorer.tokenizer.name, self.chat_template_args]))}"

    @property
    def eot_token_id(self) -> Any:
        return self.scorer.tokenizer.eos_id

    def _choose_max_length(self, requested: int | None) -> int:
        if requested is None and self.scorer.settings:
            requested = self.scorer.settings.window
        try:
            limit = self.scorer.get_window_limit(Settings.parse(self._settings | {"window": requested}))
        except SettingError as error:
            raise InputError(f"max_length={requested} is lmppl's window. {error}") from None
        default = resolve_max_length(self.scorer.config, self.tokenizer)
        return requested or min(default, limit or default)

    def _score_requests(
        self, requests: Sequence[EncodedRequest], on_response: Callable[[int, Response], None], is_quiet: bool
    ) -> list[Response]:
        """Return a response for each request, and pass each to `on_response` as soon as it is known."""
        responses: list[Response] = [(0.0, True)] * len(requests)
        # Requests with a common prefix become adjacent, so they reach the same chunk, which computes it once.
        indices = sorted(
            (index for index, request in enumerate(requests) if request.target_count),
            key=lambda index: requests[index].input_ids.tobytes(),
        )
        if not indices:
            return responses

        def collect_rows(table: ColumnTable) -> None:
            for document, log_likelihood, accuracy in zip(
                table["document"], table["log_likelihood"], table["accuracy"], strict=True
            ):
                responses[indices[document]] = response = float(log_likelihood), bool(accuracy == 1)
                on_response(indices[document], response)

        evaluation = self._create_evaluation([_create_record(requests[index]) for index in indices])
        self._result = run_evaluation(evaluation, None, not is_quiet and sys.stderr.isatty(), collect_rows)
        return responses

    def _create_evaluation(self, records: list[dict[str, Any]]) -> Evaluation:
        """Use none of the scorer's defaults that would change the ids or their windows."""
        values = self._settings | {"window": self.max_length, "protocol": "lm-eval", "bos": "none"}
        settings = resolve_settings(None, values | {"per": "document", "accuracy": True})
        corpus = Corpus(records, settings.get_group(DataSettings)).as_evaluation_corpus(settings)
        return Evaluation.from_settings(self.scorer, corpus, settings, None)


def _create_causal_scorer(
    pretrained: Any, revision: str | int | None, values: dict[str, Any]
) -> NeuralScorer:
    """Create the scorer without loading weights, so that an error in the tasks appears first."""
    if pretrained is None:
        raise InputError("Name a model, as in --model_args pretrained=openai-community/gpt2.")
    model = os.fspath(pretrained) if isinstance(pretrained, os.PathLike) else pretrained
    if revision is not None and isinstance(model, str) and not os.path.exists(model):
        model = f"{model}@{revision}"
    settings = resolve_settings(model, values)
    scorer = (
        create_scorer(model, settings) if isinstance(model, Scorer) or find_loader(model).is_neural else None
    )
    if not isinstance(scorer, NeuralScorer) or scorer.measure != "likelihood":
        raise InputError(
            f"{scorer.name if scorer else model} is not a causal neural model that runs in this process. "
            "Use one of lm-eval's own models for it, such as --model hf."
        )
    reject_unsupported_settings([(scorer, settings)])
    return scorer


def _create_record(request: EncodedRequest) -> dict[str, Any]:
    length = len(request.input_ids)
    return {
        "input_ids": request.input_ids,
        "completion_mask": np.arange(length) >= length - request.target_count,
    }


def _reject_pending_generation() -> None:
    """Fail before scoring if the same run will ask for generation later, which would discard all scores.

    lm-eval does not pass a model its other requests, so they are read from its evaluator's frame.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "lm_eval.evaluator":
        frame = frame.f_back
    requests = frame.f_locals.get("requests") if frame else None
    if isinstance(requests, dict) and requests.get("generate_until"):
        _reject_generation(requests["generate_until"])


def _reject_generation(requests: Iterable[Instance]) -> NoReturn:
    task_names = sorted({request.task_name for request in requests if request.task_name})
    origin = f" ({', '.join(task_names[:5])})" if task_names else ""
    raise InputError(
        f"Some tasks{origin} need text generation, and lmppl only computes log-likelihoods. "
        "Run them with --model hf or --model vllm."
    )
