"""Select the policy of `--precision fast`: the first that keeps the model's perplexity close to float32's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.resources import files

import numpy as np

from lmppl.data.documents import Document, TextSegment
from lmppl.errors import summarize_error
from lmppl.models.neural.engine.batches import InputSequence
from lmppl.models.neural.engine.devices import is_out_of_memory
from lmppl.models.neural.engine.precision import FLOAT32, PrecisionPolicy
from lmppl.models.neural.objectives import ScoringObjective

MAX_DRIFT = 0.002  # nats per token, which equals the relative change in perplexity
# RMS in nats. An error e adds about e^2 / 2 to the loss, whatever the sample's mean shows.
MAX_TOKEN_ERROR = 0.04
CONFIDENCE_Z_SCORE = 2  # standard errors by which the sample's drift must be below MAX_DRIFT
MAX_SAMPLE_COUNT = 4
SAMPLE_TOKENS = 2048
SAMPLE_SHIFT = 601
SAMPLE_WINDOWS = (1024, 512, 256, 128, 64, 32, 16, 16)  # rounding errors vary with the sequence length

Sampler = Callable[[int], np.ndarray]


@dataclass
class PrecisionChoice:
    policy: PrecisionPolicy
    drift: float | None = None  # relative change in perplexity from float32
    notes: list[str] = field(default_factory=list)


def select_fast_policy(
    candidates: Sequence[PrecisionPolicy], score_sample: Callable[[PrecisionPolicy, int], np.ndarray]
) -> PrecisionChoice:
    """Return the first of `candidates` within the error limits, or float32.

    `score_sample(policy, sample_index)` returns the log-probabilities of a fixed text, so the choice does not
    depend on the corpus or the worker.
    """
    notes, score_exact = list[str](), cache(partial(score_sample, FLOAT32))
    for policy in candidates:
        try:
            outcome = _evaluate_policy(policy, score_exact, partial(score_sample, policy))
        except Exception as error:  # some layers have no kernel for a dtype
            if is_out_of_memory(error):
                raise
            outcome = f"fails: {summarize_error(error)}"
        if isinstance(outcome, PrecisionChoice):
            return replace(outcome, notes=notes)
        notes.append(f"{policy.name} {outcome}")
    return PrecisionChoice(FLOAT32, 0.0, notes)


def _evaluate_policy(
    policy: PrecisionPolicy, score_exact: Sampler, score_candidate: Sampler
) -> PrecisionChoice | str:
    """Return the choice, or the reason to reject `policy`. Draw samples until the result is significant."""
    errors = np.empty(0)
    for sample_index in range(MAX_SAMPLE_COUNT):
        exact, candidate = score_exact(sample_index), score_candidate(sample_index)
        with np.errstate(invalid="ignore"):
            errors = np.append(errors, (exact - candidate)[np.isfinite(exact)])
        if not np.isfinite(errors).all():
            return "overflows"
        drift, token_error = float(np.expm1(errors.mean())), float(np.sqrt(np.mean(errors**2)))
        margin = CONFIDENCE_Z_SCORE * errors.std() / np.sqrt(len(errors))
        if token_error > MAX_TOKEN_ERROR or abs(drift) - margin > MAX_DRIFT:
            break
        if abs(drift) + margin <= MAX_DRIFT:
            return PrecisionChoice(policy, drift)
    return f"is too inaccurate: it changes the perplexity by {drift:+.2%}, and a token's loss by {token_error:.3f} nats"


def create_sample_sequences(
    objective: ScoringObjective, vocab_size: int, max_context_length: int | None, sample_index: int
) -> list[InputSequence]:
    """Split the bundled sample text. Each `sample_index` shifts the split, so rounding errors are independent."""
    text = files("lmppl").joinpath("samples/train.txt").read_text("utf-8")
    ids = objective.tokenizer.encode([TextSegment(Document(""), text)]).ids
    ids = np.resize(np.roll(ids[ids < vocab_size], sample_index * SAMPLE_SHIFT), 2 * SAMPLE_TOKENS)
    sequences, offset = [], 0
    for length in (*SAMPLE_WINDOWS, *[SAMPLE_WINDOWS[0]] * SAMPLE_TOKENS):
        if offset >= SAMPLE_TOKENS:
            break
        seq_len = min(length, max_context_length or length)
        sequences.append(objective.create_sample_sequence(ids[offset : offset + seq_len + 1]))
        offset += len(sequences[-1].input_ids)
    return sequences
