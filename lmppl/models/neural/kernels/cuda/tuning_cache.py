"""The autotuner's choices on disk. They are stored in Triton's cache, beside the compiled kernels."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
import triton

from lmppl.models.neural.kernels.cuda.operation import Config, Operation
from lmppl.utils.file_io import open_atomic_writer
from lmppl.utils.hashing import hash_files, hash_values


@dataclass(frozen=True)
class TuningResult:
    config: Config | None  # None if torch's operation runs
    seconds: dict[str, float]  # of each valid candidate


def load_result(operation: Operation) -> TuningResult | None:
    """Return None if the operation has not been tuned, or if its file is corrupt."""
    try:
        stored = json.loads(_get_operation_path(operation).read_bytes())
        config = None if stored["config"] is None else tuple(stored["config"])
        return TuningResult(config, stored["seconds"]) if config in (None, *operation.get_configs()) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_result(operation: Operation, result: TuningResult) -> None:
    _write_json(_get_operation_path(operation), {"operation": repr(operation)} | asdict(result))


def is_model_tuned(device: torch.device, shape: list[object]) -> bool:
    return _get_path("model", device, shape).exists()


def mark_model_tuned(device: torch.device, shape: list[object]) -> None:
    """Record that the kernels of models of this shape are cached, so that shorter jobs load them too."""
    if not is_model_tuned(device, shape):
        _write_json(_get_path("model", device, shape), shape)


def _write_json(path: Path, value: object) -> None:
    """Ignore an `OSError`: with a read-only cache, each process tunes again."""
    with suppress(OSError), open_atomic_writer(path) as file:
        file.write(json.dumps(value).encode())


def _get_operation_path(operation: Operation) -> Path:
    return _get_path(type(operation).__name__, operation.device, repr(operation))


def _get_path(kind: str, device: torch.device, shape: object) -> Path:
    key = hash_values([torch.cuda.get_device_name(device), _hash_software(), shape])
    return Path(triton.knobs.cache.dir, "lmppl", f"{kind}-{key}.json")


@cache
def _hash_software() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hash_values([torch.__version__, triton.__version__, transformers.__version__, hash_files(sources)])
