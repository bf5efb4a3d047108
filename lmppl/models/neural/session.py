"""One evaluation of a neural model: convert chunks to sequences, schedule their batches and yield scores."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from lmppl.config.settings import Settings
from lmppl.errors import ModelError, summarize_error
from lmppl.models.base import Identity, Scorer, ScoringSession, TokenScores
from lmppl.models.neural.engine.batches import Batch, BatchPlan, InputSequence, TokenBudget
from lmppl.models.neural.engine.devices import (
    choose_batch_tokens,
    estimate_gpu_flops,
    estimate_token_capacity,
    is_out_of_memory,
)
from lmppl.models.neural.engine.engine import Engine
from lmppl.models.neural.engine.hidden_state_cache import ChunkHiddenStates, HiddenStateCache
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.packing import pack_chunk
from lmppl.models.neural.engine.padding import plan_padded_batches
from lmppl.models.neural.engine.scheduler import BatchScheduler, HostOutputs, WaitFunction
from lmppl.models.neural.engine.thread_pool import MAX_INTER_OP_THREADS, get_usable_thread_count
from lmppl.models.neural.kernels.transfer import copy_to_device, copy_to_host_async
from lmppl.models.neural.lm_head.base import LMHead
from lmppl.models.neural.lm_head.softmax import OutputOptions
from lmppl.models.neural.optimizations.base import WorkloadEstimate
from lmppl.utils.columns import Ints
from lmppl.windowing.chunks import Chunk

# A shorter forward pass is bound by reading the weights, so it gains as much from prepacking as one of this length.
MIN_CHUNK_TOKENS = 256
# FLOPs of a batch per intra-op thread. They take a few seconds, which bounds the latency of Ctrl-C.
MAX_THREAD_FLOPS = 1e12
# After this many overflows, if they are a fifth of all batches, `fast` switches to the policy that reran them.
MAX_OVERFLOWS = 3


class TorchSession(ScoringSession):
    def __init__(
        self,
        scorer: Scorer,
        engines: Sequence[Engine],
        settings: Settings,
        identity: Identity,
        hidden_state_cache: HiddenStateCache | None,
    ) -> None:
        """`engines` lists the model's engine, then any reference's. `hidden_state_cache` is for the last of them."""
        super().__init__(scorer, identity)
        self.engines, self.settings, self._hidden_state_cache = engines, settings, hidden_state_cache
        main_engine = engines[0]
        self._options = OutputOptions(
            settings.accuracy, settings.entropy, min(settings.top_k or 0, main_engine.vocab_size)
        )
        if settings.word_boundary == "trailing":
            logit_count = main_engine.probe_factory.baseline_runner.lm_head.vocab_size
            word_start_mask = np.zeros(logit_count, np.float32)
            word_start_mask[np.flatnonzero(scorer.tokenizer.begins_word[: len(word_start_mask)])] = 1
            self._options = replace(
                self._options, word_start_mask=copy_to_device(word_start_mask, main_engine.device)
            )
        self.precision = main_engine.format_precision(main_engine.choice.policy)
        self.drift = main_engine.choice.drift
        self._policies = [engine.choice.policy for engine in engines]
        self._runners = [engine.get_runner(engine.choice.policy) for engine in engines]
        self._supports_batching = all(runner.supports_batching for runner in self._runners)
        max_tokens = settings.batch_tokens or min(
            choose_batch_tokens(device, engine.hidden_size) for engine in engines for device in engine.devices
        )
        self._scheduler = BatchScheduler(
            main_engine.device,
            TokenBudget(max_tokens if self._supports_batching else 1),
            self._get_max_workers,
        )
        self._workload: WorkloadEstimate | None = None
        self._batch_count = 0
        # Batches that overflowed, by the policy that reran them.
        self._overflow_counts: Counter[str] = Counter()
        self._notes = list(scorer.loading_notes)
        # From an optimization that passed validation but failed on a real batch.
        self._optimization_error: str | None = None

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        if not len(chunk.windows):
            return []
        self._validate_token_ids(chunk.tokens.id, min(engine.vocab_size for engine in self.engines))
        plans, distinct_fraction = self._plan_batches(chunk)
        self._workload = self._estimate_workload(chunk, distinct_fraction)
        self._tune_runners()
        cached_states = self._get_cached_states(chunk)
        launch = partial(self._launch_with_fallback, cached_states=cached_states)
        return self._iter_scores(self._scheduler.submit(plans, launch), cached_states)

    def get_notes(self) -> list[str]:
        overflow_notes = [
            f"{count} of the batches overflowed and ran again in {name}"
            for name, count in self._overflow_counts.items()
        ]
        failure_notes = (
            [f"the optimizations for long jobs are off, because a batch failed: {self._optimization_error}"]
            if self._optimization_error
            else []
        )
        return [*self.engines[0].notes, *overflow_notes, *self._notes, *failure_notes]

    def close(self) -> None:
        self._scheduler.close()
        # Free the weights without waiting for the garbage collector.
        del self._scheduler, self._runners, self.engines

    def _validate_token_ids(self, ids: Ints, vocab_size: int) -> None:
        """Reject an id that is out of bounds. On a GPU it would corrupt the process's CUDA context."""
        if (max_token_id := int(ids.max(initial=0))) >= vocab_size:
            raise ModelError(
                f"The tokenizer gives {self.scorer.tokenizer.id_to_token(max_token_id)!r} the id {max_token_id}, "
                f"but the model's vocab_size is only {vocab_size}. Use the tokenizer that it was trained with."
            )

    def _validate_sequences(self, sequences: Iterable[InputSequence]) -> Iterator[InputSequence]:
        """Check the inputs that are not among the chunk's tokens: a mask token, and an encoder's context."""
        vocab_size = min(engine.input_vocab_size for engine in self.engines)
        for sequence in sequences:
            ids = sequence.input_ids if sequence.source_ids is None else sequence.source_ids
            self._validate_token_ids(ids, vocab_size)
            yield sequence

    def _get_cached_states(self, chunk: Chunk) -> ChunkHiddenStates | None:
        # The input of a plain `LMHead` is the full logits, which are too large to cache.
        if self._hidden_state_cache is None or type(self._runners[-1].lm_head) is LMHead:
            return None
        return self._hidden_state_cache.get_or_create(
            chunk, self.engines[-1].hidden_size, self._policies[-1].name, self.settings.masking
        )

    def _plan_batches(self, chunk: Chunk) -> tuple[Iterator[BatchPlan], float]:
        """Also estimate the fraction of the input tokens that remains once prefixes are shared."""
        budget = self._scheduler.budget
        if not all(runner.packs_rows for runner in self._runners):
            sequences = self.engines[0].objective.create_sequences(
                chunk, self.settings, self._supports_batching
            )
            return plan_padded_batches(self._validate_sequences(sequences), budget), 1.0
        first = next(later := pack_chunk(chunk))
        plans = (part for plan in chain([first], later) for part in plan.split_by_budget(budget))
        return plans, first.token_count / len(first.input_ids)

    def _estimate_workload(self, chunk: Chunk, distinct_fraction: float) -> WorkloadEstimate:
        """Extrapolate the size of the whole job from `chunk` and the chunks before it."""
        engine = self.engines[0]
        input_token_count = engine.objective.count_input_tokens(chunk)
        token_count = max(input_token_count, MIN_CHUNK_TOKENS)
        engine.processed_token_count += token_count
        engine.lifetime_token_count += int(token_count * distinct_fraction)
        progress_fraction = chunk.progress_range[1] - chunk.progress_range[0] if chunk.progress_range else 0
        job_token_count = token_count / progress_fraction if progress_fraction > 0 else 0
        total_token_count = max(engine.processed_token_count, job_token_count)
        gpu_seconds = 0.0
        if engine.device.type == "cuda":
            distinct_token_count = max(engine.lifetime_token_count, job_token_count * distinct_fraction)
            flop_count = 2 * engine.parameter_count * distinct_token_count
            gpu_seconds = flop_count / estimate_gpu_flops(engine.device, self._policies[0].matmul_dtype)
        return WorkloadEstimate(
            total_token_count,
            total_token_count * (1 - len(chunk.target_indices) / max(input_token_count, 1)),
            gpu_seconds,
            int((chunk.windows.end - chunk.windows.begin).max()) - 1,
        )

    def _tune_runners(self) -> None:
        assert self._workload
        self._runners = [
            engine.get_tuned_runner(policy, self._workload)
            for engine, policy in zip(self.engines, self._policies, strict=True)
        ]

    def _get_max_workers(self, token_count: int) -> int:
        if not all(engine.is_thread_safe for engine in self.engines):
            return 1
        thread_count = get_usable_thread_count()
        flops = 2 * token_count * sum(engine.parameter_count for engine in self.engines)
        token_capacity = min(
            estimate_token_capacity(engine.device, engine.hidden_size) for engine in self.engines
        )
        return min(
            MAX_INTER_OP_THREADS,
            thread_count,
            int(thread_count * MAX_THREAD_FLOPS / flops),
            token_capacity // token_count,
        )

    def _launch_with_fallback(self, batch: Batch, cached_states: ChunkHiddenStates | None) -> WaitFunction:
        """Launch `batch` on a worker thread. If the tuned runners fail, fall back to the default runners."""
        runners = self._runners
        if self._optimization_error is None:
            try:
                return self._launch_batch(runners, batch, cached_states)
            except Exception as error:  # a compiler or a kernel may raise anything
                if is_out_of_memory(error):
                    raise
                self._optimization_error = summarize_error(error)
        return self._launch_batch(
            [engine.get_runner(runner.policy) for engine, runner in zip(self.engines, runners, strict=True)],
            batch,
        )

    def _launch_batch(
        self, runners: list[ModelRunner], batch: Batch, cached_states: ChunkHiddenStates | None = None
    ) -> WaitFunction:
        batch.policies = [runner.policy for runner in runners]
        with ExitStack() as stack:
            main_runner, *reference_runners = (
                stack.enter_context(runner.acquire_clone()) for runner in runners
            )
            last_hidden_states = hidden_states = main_runner.compute_hidden_states(batch)
            reference, cached = None, None
            for reference_runner in reference_runners:
                cached = cached_states.get(batch.unique_token_indices) if cached_states else None
                last_hidden_states = (
                    reference_runner.compute_hidden_states(batch)
                    if cached is None
                    else copy_to_device(cached, reference_runner.device)
                )
                reference = reference_runner.lm_head, last_hidden_states
            outputs = main_runner.run_lm_head(batch, hidden_states, self._options, reference)
            if cached_states and cached is None:
                outputs["hidden_states"] = last_hidden_states.float()
            return copy_to_host_async(outputs)

    def _iter_scores(
        self, results: Iterator[tuple[Batch, HostOutputs]], cached_states: ChunkHiddenStates | None = None
    ) -> Iterator[TokenScores]:
        for batch, outputs in results:
            self._batch_count += 1
            new_hidden_states = outputs.pop("hidden_states", None)
            is_finite = all(np.isfinite(output).all() for output in outputs.values())
            if not is_finite and (overflow_runners := self._get_overflow_runners(batch)):
                launch = partial(self._launch_batch, overflow_runners)
                yield from self._iter_scores(self._scheduler.run_immediately(batch.plan, launch))
                continue
            if batch.layout and len(batch.plan) > 1 and np.isnan(outputs["log_probs"]).any():
                yield from self._isolate_nan(batch)
                continue
            if cached_states and new_hidden_states is not None:
                cached_states.put(batch.token_indices, new_hidden_states[batch.inverse_indices])
            yield TokenScores(
                batch.token_indices,
                **{name: output[batch.inverse_indices] for name, output in outputs.items()},
            )

    def _isolate_nan(self, batch: Batch) -> Iterator[TokenScores]:
        """Rerun a packed row one sequence at a time, so that the error names the document that causes the NaN.

        The NaN reaches other sequences through an attention weight of zero. The first NaN ends the evaluation.
        """
        runners = [
            engine.get_runner(policy) for engine, policy in zip(self.engines, batch.policies, strict=True)
        ]
        launch, budget = partial(self._launch_batch, runners), TokenBudget(1, is_strict=True)
        for scores in self._iter_scores(self._scheduler.run_immediately(batch.plan, launch, budget)):
            yield scores
            if np.isnan(scores.log_probs).any():
                return

    def _get_overflow_runners(self, batch: Batch) -> list[ModelRunner] | None:
        """Return the runners that rerun a `batch` that overflowed, or None if its policies were already exact."""
        overflow_policies = [
            engine.get_overflow_policy(policy)
            for engine, policy in zip(self.engines, batch.policies, strict=True)
        ]
        if overflow_policies == batch.policies:
            return None
        self._overflow_counts[overflow_policies[0].name] += 1
        overflow_count = self._overflow_counts[overflow_policies[0].name]
        is_frequent = (
            overflow_count >= MAX_OVERFLOWS and 4 * overflow_count >= self._batch_count - overflow_count
        )
        if is_frequent and self.engines[0].is_fast and batch.policies == self._policies:
            self._policies = overflow_policies
            self._tune_runners()
            self._notes.append(f"later batches ran in {overflow_policies[0].name}")
        return [
            engine.get_runner(policy) for engine, policy in zip(self.engines, overflow_policies, strict=True)
        ]
