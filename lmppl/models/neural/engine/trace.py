"""Trace the module calls of one forward pass. Optimizations locate modules by this trace instead of by name."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module. Tensor IDs are assigned in order of first appearance."""

    name: str
    input_id: int | None  # None unless its only argument was a tensor
    output_id: int | None
    is_per_token: bool  # whether input and output are both [batch_size, seq_len, features]


@dataclass(frozen=True)
class OperatorCall:
    """One call of a torch function or method that returns tensors."""

    name: str
    module_name: str  # of the innermost module that was running
    input_ids: tuple[int | None, ...]  # None for an argument that is not a tensor
    output_id: int | None


@dataclass(frozen=True)
class Trace:
    calls: list[ModuleCall]  # in order of completion, so a module follows its submodules
    operators: list[OperatorCall]  # empty unless they were recorded

    def get_single_calls(self) -> list[ModuleCall]:
        """Return the calls of the modules that ran exactly once."""
        counts = Counter(call.name for call in self.calls)
        return [call for call in self.calls if counts[call.name] == 1]

    def get_direct_operators(self, module_name: str) -> list[OperatorCall]:
        """Return the operators that a module's `forward` calls itself, outside its submodules."""
        return [operator for operator in self.operators if operator.module_name == module_name]

    def get_consumers(self, tensor_id: int | None) -> list[OperatorCall]:
        return self._consumers[tensor_id]

    @cached_property
    def _consumers(self) -> defaultdict[int | None, list[OperatorCall]]:
        consumers = defaultdict(list)
        for operator in self.operators:
            for tensor_id in operator.input_ids:
                consumers[tensor_id].append(operator)
        return consumers

    def find_residual_branch(self, norm_name: str) -> str | None:
        """If the norm's input is a sum with a module's output, which nothing else reads, return that module's name."""
        input_id = next(call.input_id for call in self.calls if call.name == norm_name)
        # A second producer is an in-place operator.
        producers = [operator for operator in self.operators if operator.output_id == input_id]
        if [(operator.name, len(operator.input_ids)) for operator in producers] != [("add", 2)]:
            return None
        operand_ids = set(producers[0].input_ids) - {None}
        branch_ids = {tensor_id for tensor_id in operand_ids if self.get_consumers(tensor_id) == producers}
        outermost_first = (call for call in reversed(self.get_single_calls()) if call.is_per_token)
        return next((call.name for call in outermost_first if call.output_id in branch_ids), None)


class _OperatorRecorder(TorchFunctionMode):
    def __init__(self, record: Callable[[str, list[Any], Any], None]) -> None:
        super().__init__()
        self.record = record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        # Dropout in evaluation mode, and a cast to the same dtype, return their input unchanged.
        is_identity = bool(args) and output is args[0] and not func.__name__.endswith("_")
        if isinstance(output[0] if type(output) is tuple and output else output, Tensor) and not is_identity:
            self.record(func.__name__, [*args, *(kwargs or {}).values()], output)
        return output


def trace_modules(
    model: nn.Module, run_forward: Callable[[], object], records_operators: bool = False
) -> Trace:
    calls: list[ModuleCall] = []
    operators: list[OperatorCall] = []
    running_names = [""]
    seen: dict[int, tuple[int, Tensor]] = {}  # references each tensor, so that no `id` is reused

    def get_tensor_id(value: Any) -> int | None:
        return seen.setdefault(id(value), (len(seen), value))[0] if isinstance(value, Tensor) else None

    def record_call(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        only_input = args[0] if len(args) == 1 and not kwargs else None
        is_per_token = all(isinstance(value, Tensor) and value.dim() == 3 for value in (only_input, output))
        calls.append(ModuleCall(name, get_tensor_id(only_input), get_tensor_id(output), is_per_token))
        running_names.pop()

    def record_operator(name: str, arguments: list[Any], output: Any) -> None:
        input_ids = tuple(map(get_tensor_id, arguments))
        operators.append(OperatorCall(name, running_names[-1], input_ids, get_tensor_id(output)))

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(
                module.register_forward_pre_hook(lambda *_, name=name: running_names.append(name))
            )
            stack.enter_context(module.register_forward_hook(partial(record_call, name), with_kwargs=True))
        if records_operators:
            stack.enter_context(_OperatorRecorder(record_operator))
        run_forward()
    return Trace(calls, operators)
