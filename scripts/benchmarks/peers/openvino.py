"""OpenVINO in float32: the stock model converted whole, with the log-softmax inside its graph."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.timing import Run, find_fastest

# The ids that the model reads, and the target of each position, which is -1 where it is not scored.
Example = tuple[list[int], list[int]]


class _Scoring(torch.nn.Module):
    def __init__(self, model: Any, causal: bool) -> None:
        super().__init__()
        self.model, self.options = model, {"use_cache": False} if causal else {}

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(input_ids=inputs, **self.options).logits
        return logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


class OpenVinoModel:
    def __init__(self, model: Any, causal: bool = True) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so it sends no usage statistics
        import openvino

        self.openvino, self.causal = openvino, causal
        example = tuple(torch.ones(2, 9, dtype=torch.long) for _ in range(2))
        shape = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            exported = torch.export.export(_Scoring(model, causal), example, dynamic_shapes=(shape, shape))
            self.converted = openvino.convert_model(exported)
        self._compiled: dict[Any, Any] = {}

    def select_settings(
        self, examples: Callable[[], list[Example]], sizes: Sequence[int]
    ) -> Mapping[str, Run]:
        """Return a run at the fastest setting: any batch size, with all cores on one batch or with a stream on each."""
        trial = sorted(examples(), key=lambda example: len(example[0]))
        lengths = {len(inputs) for inputs, _ in trial}
        fixed = lengths.pop() if len(lengths) == 1 and sizes == [1] else None  # a fixed shape is faster
        streams = torch.get_num_threads()
        trial = trial[:: max(1, min(4, len(trial) // (streams * sizes[-1])))][: 8 * sizes[-1]]
        settings = [(size, count) for size in sizes for count in {1, streams}]
        size, count = find_fastest(
            lambda setting: lambda: self._score_examples(trial, *setting, fixed), settings
        )
        name = f"OpenVINO, batch {size}, {count} {'streams' if count > 1 else 'stream'}"
        return {name: lambda: self._score_examples(examples(), size, count, fixed)}

    def _score_examples(self, examples: list[Example], size: int, streams: int, length: int | None) -> float:
        queue, sums = self._get_queue(streams, length), list[float]()
        queue.set_callback(
            lambda request, scored: sums.append(request.get_output_tensor().data[scored].sum(dtype=float))
        )
        for batch in self._create_batches(examples, size):
            inputs, targets = np.full((2, len(batch), len(batch[0][0])), -1, np.int64)
            for row, (ids, target_ids) in enumerate(batch):
                inputs[row, : len(ids)], targets[row, : len(ids)] = ids, target_ids
            queue.start_async([inputs.clip(0), targets.clip(0)], targets >= 0)
        queue.wait_all()
        return sum(sums)

    def _create_batches(self, examples: list[Example], size: int) -> list[list[Example]]:
        """Batch by length to minimize padding. A masked model's batch has one length, and needs no mask."""
        batches: list[list[Example]] = []
        for example in sorted(examples, key=lambda example: -len(example[0])):
            if (
                not batches
                or len(batches[-1]) == size
                or not (self.causal or len(example[0]) == len(batches[-1][0][0]))
            ):
                batches.append([])
            batches[-1].append(example)
        return batches

    def _get_queue(self, streams: int, length: int | None) -> Any:
        if (streams, length) not in self._compiled:
            model = self.converted.clone()
            model.reshape({index: [1, length] if length else [-1, -1] for index in range(2)})
            options = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": streams}
            compiled = self.openvino.compile_model(model, "CPU", options)
            self._compiled[streams, length] = self.openvino.AsyncInferQueue(compiled, streams)
        return self._compiled[streams, length]
