"""Add custom metrics to the evaluation logs of a transformers Trainer."""

import inspect
import logging
from typing import Any

import torch.distributed as distributed
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from lmppl.errors import InputError
from lmppl.models.neural.loading.in_memory import reject_sharded_model


class MetricsCallback(TrainerCallback):
    """Subclasses implement `compute_metrics`. It is called once for each evaluation of the Trainer."""

    def __init__(self) -> None:
        # The step of the current evaluation, and the key prefixes of the datasets that it has logged.
        self._step, self._dataset_prefixes = -1, set[str]()

    def is_lower_better(self, key: str) -> bool:
        """Return True if `key` names a metric of this callback that should be minimized."""
        raise NotImplementedError

    def compute_metrics(self, model: Any, tokenizer: Any, rank: int, world_size: int) -> dict[str, float]:
        """Return the metrics by key. Called on each of the `world_size` processes."""
        raise NotImplementedError

    @staticmethod
    def all_gather(value: Any) -> list[Any]:
        """Return `value` from every process, in rank order."""
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        reject_sharded_model(model)
        if args.eval_strategy == "no":
            logging.getLogger("lmppl").warning(
                "%s runs only when the Trainer evaluates. Set eval_strategy, or call trainer.evaluate().",
                type(self).__name__,
            )
        # The Trainer maximizes a metric unless its name ends in "loss", so it would keep the worst checkpoint.
        if self.is_lower_better(f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"):
            args.greater_is_better = False
        self._dataset_prefixes.clear()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._dataset_prefixes.clear()  # the best checkpoint may have been loaded, at the same step

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """Update `logs` in place: `evaluate` returns that same dict, and logs it before any `on_evaluate`."""
        runtime_keys = [key for key in logs or () if key.startswith("eval_") and key.endswith("_runtime")]
        if not runtime_keys:
            return
        if not self._track_evaluation(min(runtime_keys, key=len).removesuffix("_runtime"), state.global_step):
            return
        rank, world_size = 0, 1
        if distributed.is_available() and distributed.is_initialized():
            rank, world_size = distributed.get_rank(), distributed.get_world_size()
        metrics = self.compute_metrics(kwargs["model"], kwargs.get("processing_class"), rank, world_size)
        if conflicts := logs.keys() & metrics.keys():
            raise InputError(
                f"The Trainer already logs {min(conflicts)}. Pass name= to {type(self).__name__}, to prefix its keys."
            )
        logs.update(metrics)
        if state.log_history:
            state.log_history[-1].update(metrics)
        # The `report_to` callbacks come first and have already run.
        for callback in self._get_preceding_callbacks():
            callback.on_log(args, state, control, logs=dict(metrics), **kwargs)

    def _track_evaluation(self, prefix: str, step: int) -> bool:
        """Record a dataset's log, and return True if it starts an evaluation.

        With a dict of datasets, the Trainer logs each one separately under its own prefix, and merges the logs.
        """
        seen = self._dataset_prefixes
        is_first = not seen or step != self._step or prefix in seen or "eval" in {prefix, *seen}
        self._step, self._dataset_prefixes = step, {prefix} if is_first else {prefix, *seen}
        return is_first

    def _get_preceding_callbacks(self) -> list[Any]:
        """Find the calling `CallbackHandler` on the stack, since the Trainer does not expose it to callbacks."""
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        callbacks = frame.f_locals["self"].callbacks if frame else [self]
        return callbacks[: callbacks.index(self)]
