"""A linear LM head whose logits never leave a Triton kernel's registers."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from lmppl.models.neural.engine.precision import PrecisionPolicy
from lmppl.models.neural.kernels.cuda.autotune import run_operation
from lmppl.models.neural.kernels.cuda.lm_head import lm_head_kernel
from lmppl.models.neural.kernels.cuda.operation import Config, Operation
from lmppl.models.neural.kernels.cuda.tiles import create_descriptor
from lmppl.models.neural.lm_head.base import LMHead, LogitTransform, concatenate_outputs
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.lm_head.softmax import OutputOptions, Outputs, SoftmaxStatistics, compute_kl_outputs

MAX_TABLE_ENTRIES = 1 << 24  # rows times vocabulary tiles, in each table of statistics of one launch
TUNING_ROWS = 8192

HeadInput = tuple[ChunkedLMHead, Tensor]  # a head, and its hidden states [rows, hidden_size]


class TritonLMHead(ChunkedLMHead):
    """Top-k and word boundaries have no kernel, so they use the tiled logits of the base class."""

    def score(self, hidden_states: Tensor, targets: Tensor, options: OutputOptions) -> Outputs:
        if options.needs_logits:
            return super().score(hidden_states, targets, options)
        return self._run_kernel(targets, options, [(self, hidden_states)])

    def score_with_reference(
        self,
        hidden_states: Tensor,
        targets: Tensor,
        options: OutputOptions,
        reference: LMHead,
        reference_hidden_states: Tensor,
    ) -> Outputs:
        if options.needs_logits or not (
            isinstance(reference, ChunkedLMHead)
            and reference.policy.is_mixed
            and (reference.vocab_size, reference.weight.device) == (self.vocab_size, self.weight.device)
        ):
            return super().score_with_reference(
                hidden_states, targets, options, reference, reference_hidden_states
            )
        return self._run_kernel(
            targets, options, [(self, hidden_states), (reference, reference_hidden_states)]
        )

    def _run_kernel(self, targets: Tensor, options: OutputOptions, inputs: list[HeadInput]) -> Outputs:
        shapes = tuple(HeadShape.from_head(head) for head, _ in inputs)
        operation = HeadScores(
            self.device, self.policy.matmul_dtype, shapes, options.accuracy, options.entropy
        )
        # In a model that is split across GPUs, the last layer may be on another one than a tied head.
        inputs = [(head, states.to(self.device)) for head, states in inputs]
        return run_operation(operation, targets.to(self.device), inputs)


@dataclass(frozen=True)
class HeadShape:
    hidden_size: int
    policy: PrecisionPolicy
    has_bias: bool
    has_scale: bool
    has_softcap: bool

    @staticmethod
    def from_head(head: ChunkedLMHead) -> "HeadShape":
        flags = head.bias is not None, head.transform.scale != 1, bool(head.transform.cap)
        return HeadShape(head.weight.shape[1], head.policy, *flags)


@dataclass(frozen=True)
class HeadScores(Operation):
    """Maps targets [rows], and the inputs of a model's head and perhaps a reference's, to the head's outputs."""

    shapes: tuple[HeadShape, ...]
    accuracy: bool
    entropy: bool

    @property
    def tolerance(self) -> float:
        return 1e-4  # both sides have float32 logits

    @property
    def tuning_tokens(self) -> int:
        return TUNING_ROWS

    def get_configs(self) -> list[Config]:
        """Return the three block sizes, and the numbers of warps and stages. KL holds two tiles in registers."""
        if len(self.shapes) > 1:
            return [(128, 128, 64, 8, 3), (64, 128, 64, 4, 3)]
        return [(128, 128, 64, 4, 3), (128, 256, 64, 8, 4)]

    def create_inputs(self, token_count: int) -> tuple[Any, ...]:
        vocab_size, inputs = 2 * token_count + 37, []
        for index, shape in enumerate(self.shapes):
            sizes = (token_count, shape.hidden_size), (vocab_size, shape.hidden_size), (vocab_size,)
            states, weight, bias = self.create_random(*sizes, dtype=shape.policy.matmul_dtype)
            transform = LogitTransform(
                vocab_size, 0.8 if shape.has_scale else 1, 9.0 if shape.has_softcap else None
            )
            weight = weight.roll(index, 0) * (2 * shape.hidden_size**-0.5)
            head = ChunkedLMHead(
                weight, bias if shape.has_bias else None, transform, shape.policy, self.device
            )
            inputs.append((head, states))
        targets = torch.arange(token_count, device=self.device) * 7 % vocab_size
        head, states = inputs[0]
        targets[:64] = (states[:64] @ head.weight.T).argmax(1)  # so that some are correct
        return targets, inputs

    def run_torch(self, targets: Tensor, inputs: list[HeadInput]) -> Outputs:
        (head, states), options = inputs[0], OutputOptions(self.accuracy, self.entropy)
        if len(inputs) == 1:
            return ChunkedLMHead.score(head, states, targets, options)
        return ChunkedLMHead.score_with_reference(head, states, targets, options, *inputs[1])

    def run_triton(self, config: Config, targets: Tensor, inputs: list[HeadInput]) -> Outputs:
        max_rows = max(1, MAX_TABLE_ENTRIES * config[1] // inputs[0][0].vocab_size // config[0]) * config[0]
        weights = [
            head.weight[: head.vocab_size].to(head.policy.matmul_dtype).contiguous() for head, _ in inputs
        ]
        outputs = []
        for start in range(0, len(targets), max_rows):
            rows = slice(start, start + max_rows)
            block_inputs = [(head, states[rows]) for head, states in inputs]
            outputs.append(self._score_rows(config, targets[rows], block_inputs, weights))
        return concatenate_outputs(outputs)

    def _score_rows(
        self, config: Config, targets: Tensor, inputs: list[HeadInput], weights: list[Tensor]
    ) -> Outputs:
        block_m, block_n, block_k, num_warps, num_stages = config
        row_count, vocab_size, has_reference = len(targets), len(weights[0]), len(inputs) > 1
        tile_count = triton.cdiv(vocab_size, block_n)

        def create_table(is_needed: bool = True, dtype: torch.dtype = torch.float32) -> Any:
            return targets.new_empty(tile_count, row_count, dtype=dtype).T if is_needed else None

        arguments: list[Any] = []
        statistics: list[SoftmaxStatistics] = []
        for (head, states), weight in zip(inputs, weights, strict=True):
            tables = SoftmaxStatistics(
                block_n,
                targets.new_empty(row_count, dtype=torch.float32),
                create_table(),
                create_table(),
                create_table(self.accuracy or has_reference, torch.int32),
                create_table(self.entropy and not statistics),
            )
            statistics.append(tables)
            arguments += [
                create_descriptor(states.to(weight.dtype).contiguous(), block_m, block_k),
                create_descriptor(weight, block_n, block_k), weight.shape[1], head.bias,
                None if head.transform.scale == 1 else head.transform.scale, head.transform.cap,
                tables.target_logits, tables.max_logits, tables.sum_exp, tables.argmax_ids, tables.entropy_sums,
            ]  # fmt: skip
        log_ratio_sums = create_table(has_reference)
        lm_head_kernel[(triton.cdiv(row_count, block_m) * tile_count,)](
            *arguments, *([] if has_reference else [None] * len(arguments)), log_ratio_sums,
            targets, row_count, vocab_size, block_m, block_n, block_k, num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        outputs = statistics[0].compute_outputs(targets, self.accuracy)
        if has_reference:
            model, reference = statistics
            outputs |= compute_kl_outputs(model, reference, reference.sum_exp, log_ratio_sums, targets)
        return outputs
