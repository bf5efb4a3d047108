"""The metadata keys of a GGUF file's architecture, with a record of those that were read."""

from typing import Any

from lmppl.errors import InputError, format_names
from lmppl.models.neural.loading.gguf.file import GgufFile

_REQUIRED = object()
# The keys that do not affect scores, or that only repeat a tensor's shape, which loading validates.
_REDUNDANT_KEYS = frozenset(
    {
        "attention.head_count",
        "attention.value_length",
        "attention.value_length_swa",
        "expert_count",
        "expert_feed_forward_length",
        "expert_shared_feed_forward_length",
        "feed_forward_length",
        "pooling_type",
        "rope.scaling.finetuned",
        "tensor_data_layout",
        "vocab_size",
    }
)
# Outside the architecture's keys, llama.cpp changes the model only for these, such as Hadamard-rotated weights.
_OTHER_MODEL_PREFIXES = ("prism.", "adapter.", "xielu.")
# The values with which a key leaves any architecture unchanged.
_NEUTRAL_VALUES = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
}


class Hyperparameters:
    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in file.metadata.items()
            if key.startswith(self._prefix)
        }
        self._read_keys = set(_REDUNDANT_KEYS)

    def read_value(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return the value of `key`, which has no architecture prefix, and record that it is applied."""
        self._read_keys.add(key)
        if (value := self._values.get(key, default)) is _REQUIRED:
            raise InputError(
                f"{self.file.name} has no metadata key {self._prefix}{key}. Convert the model again."
            )
        return value

    def accept_value(self, key: str, expected: Any) -> None:
        """Record that `key` is applied if its value is the one that the transformers model implements."""
        if self._values.get(key) == expected:
            self._read_keys.add(key)

    def has_tensor(self, *suffixes: str) -> bool:
        return any(name.endswith(suffixes) for name in self.file.tensors)

    def get_shape(self, suffix: str) -> tuple[int, ...]:
        """Return the shape of the first tensor whose name ends with `suffix`."""
        for name, info in self.file.tensors.items():
            if f".{name}".endswith(f".{suffix}"):
                return info.shape
        raise InputError(f"{self.file.name} has no tensor {suffix}. Name a file with a model's full weights.")

    def check_all_applied(self) -> None:
        unapplied = [
            f"{self._prefix}{key}={str(value)[:40]}"
            for key, value in self._values.items()
            if key not in self._read_keys and value not in _NEUTRAL_VALUES.get(key, ())
        ]
        unapplied += [key for key in self.file.metadata if key.startswith(_OTHER_MODEL_PREFIXES)]
        if unapplied:
            raise InputError(
                f"{self.file.name} has metadata that lmppl can't apply, so the score would be another model's: "
                f"{format_names(sorted(unapplied))}. Score the checkpoint that it was converted from."
            )
