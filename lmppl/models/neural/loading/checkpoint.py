"""Resolve a checkpoint's name to its files, config, tokenizer and revision. `model_loader.py` loads the weights."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from lmppl.config.model_kwargs import LOADING_ARGUMENTS
from lmppl.errors import InputError, ModelError, create_missing_package_error
from lmppl.models.neural.loading import quantization
from lmppl.models.neural.loading.config import create_meta_model, get_auto_class
from lmppl.models.neural.loading.config_overrides import apply_overrides
from lmppl.models.neural.loading.errors import translate_load_errors
from lmppl.models.neural.loading.hub_kernels import block_hub_kernels
from lmppl.models.neural.loading.model_loader import load_model
from lmppl.models.neural.loading.tokenizer_files import TOKENIZER_FILES, load_tokenizer_files
from lmppl.utils.file_io import get_extension
from lmppl.utils.hashing import compute_short_hash, hash_files
from lmppl.utils.hub import TOKENIZER_DEFINITION_FILES, Repository

if TYPE_CHECKING:
    from lmppl.models.neural.loading.gguf.file import GgufFile

_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".json", ".jinja", ".py")
_MEMORY_MAPPED_SUFFIXES = (".safetensors", ".bin")
_WEIGHT_FILE_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


class Checkpoint:
    """A model that lmppl loads by name: a Hub id, a directory, a PEFT adapter or a GGUF file."""

    def __init__(
        self,
        name: str,
        trust_remote_code: bool,
        repo: Repository | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        ignore_adapter: bool = False,
    ) -> None:
        """`repo` already includes any `subfolder` of `model_kwargs`. The other keys apply to an adapter's base."""
        self.name, self.repo = name, repo or Repository.from_model_name(name)
        self.trust_remote_code = trust_remote_code
        self.model_kwargs = {key: value for key, value in (model_kwargs or {}).items() if key != "subfolder"}
        self.base: Checkpoint | None = None
        self.gguf: GgufFile | None = None
        self.virtual_tokens = 0  # of an adapter's tuned prompt or prefix
        self.has_weight_scales = False  # whether lmppl applies the scales of FP8 weights
        self._is_dequantized = (
            False  # whether transformers dequantizes the weights in place of using a Hub kernel
        )
        self.notes: list[str] = []
        if get_extension(name) == ".gguf":
            self.gguf = self._open_gguf()
        elif not ignore_adapter and (adapter := self.repo.read_json("adapter_config.json")):
            self.base = self._open_base_checkpoint(adapter)
            self.notes += self.base.notes
            self.virtual_tokens = adapter.get("num_virtual_tokens") or 0
        self._files = {file: _get_stat_key(file) for file in self._list_local_files()}
        with translate_load_errors(name, InputError):
            self.config: Any = self.base.config if self.base else self._load_config()

    def _open_gguf(self) -> "GgufFile":
        if not transformers.utils.is_gguf_available():
            raise create_missing_package_error(f"Loading {self.name}", "gguf")
        from lmppl.models.neural.loading.gguf.file import GgufFile

        return GgufFile(self.name, self.repo)

    def _open_base_checkpoint(self, adapter: dict[str, Any]) -> "Checkpoint":
        if adapter.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            raise InputError(f"{self.name} is an adapter for {adapter['task_type']}, not a language model.")
        directory = Path(self.repo.location, self.repo.subfolder)
        has_weights = any(any(directory.glob(pattern)) for pattern in _WEIGHT_FILE_PATTERNS)
        if has_weights and (directory / "config.json").is_file():
            self.notes.append(
                "the adapter is applied to the full weights in its directory, so they must be unmerged"
            )
            return Checkpoint(
                self.name, self.trust_remote_code, self.repo, self.model_kwargs, ignore_adapter=True
            )
        base = adapter.get("base_model_name_or_path")
        if not base or Path(base).resolve() == directory.resolve():
            raise InputError(f"{self.name} names no base model. Set base_model_name_or_path in its config.")
        base += f"@{adapter['revision']}" if adapter.get("revision") else ""
        return Checkpoint(base, self.trust_remote_code, model_kwargs=self.model_kwargs)

    def _load_config(self) -> Any:
        if self.gguf:
            from lmppl.models.neural.loading.gguf.architectures import read_config_fields

            fields = read_config_fields(self.gguf)
            config = transformers.AutoConfig.for_model(**fields)
        else:
            fields = self.repo.read_json("config.json")
            config = transformers.AutoConfig.from_pretrained(
                self.repo.location, **self.repo.download_options, trust_remote_code=self.trust_remote_code
            )
        if overrides := {k: v for k, v in self.model_kwargs.items() if k not in LOADING_ARGUMENTS}:
            config = apply_overrides(config, fields, overrides, self.name)
        if self.model_kwargs.get("quantization_config", True) is None:
            quantization.remove_stored_config(config)
        elif not self.gguf and quantization.has_weight_scales(config, self.repo):
            quantization.remove_stored_config(config)
            self.has_weight_scales = True
            self.notes.append("the FP8 weights are dequantized, and the activations are not quantized")
        elif not self.trust_remote_code and (method := quantization.get_hub_kernel_method(config)):
            quantization.request_dequantization(config)
            self._is_dequantized = True
            self.notes.append(
                f"the {method} weights are dequantized, and the activations are not quantized, because the "
                "method's kernels are remote code; --trust-remote-code allows them"
            )
        return config

    @cached_property
    def _tokenizer_source(self) -> "tuple[Checkpoint, Repository] | None":
        """Return the location of the tokenizer files: here, above a subfolder, or with an adapter's base."""
        if self.gguf:
            from lmppl.models.neural.loading.gguf.vocabulary import find_unsupported_feature

            return None if find_unsupported_feature(self.gguf.metadata) else (self, self.repo)
        for repo in dict.fromkeys([self.repo, replace(self.repo, subfolder="")]):
            repo.check_available(*TOKENIZER_DEFINITION_FILES)
            if any(map(repo.find_file, TOKENIZER_FILES)):
                return self, repo
        return self.base._tokenizer_source if self.base else None

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer_source is not None

    def load_tokenizer(self) -> Any:
        source, repo = self._tokenizer_source or (self, None)
        with translate_load_errors(f"the tokenizer of {self.name}", InputError):
            if source.gguf:
                from lmppl.models.neural.loading.gguf.vocabulary import build_tokenizer

                return build_tokenizer(source.gguf.metadata, source.name)
            if repo is None:  # transformers would create an empty tokenizer
                raise InputError(f"{self.name} has no tokenizer files. Name its tokenizer with --tokenizer.")
            return load_tokenizer_files(repo, self.trust_remote_code, self.config)

    @cached_property
    def revision(self) -> str:
        """Return the commit or a hash of the local files, followed by whatever else determines the weights."""
        parts = [hash_files(self._files) if self.repo.is_local else str(self.repo.revision)[:12]]
        if self.repo.subfolder and not self.repo.is_local:
            parts.append(self.repo.subfolder)
        if self.base:
            parts.append(self.base.revision)
        elif self.model_kwargs:
            parts.append(compute_short_hash(json.dumps(self.model_kwargs, sort_keys=True)))
        labels = {
            "gguf": self.gguf,
            "scaled": self.has_weight_scales,
            "dequantized": self._is_dequantized,
            "text": self._auto_class is not get_auto_class(self.config),
        }
        return "+".join(parts + [label for label, applies in labels.items() if applies])

    def check_unchanged(self, is_loaded: bool) -> None:
        """Raise `ModelError` if the weights no longer match `revision`.

        If `is_loaded`, the weights are memory-mapped, and change only if the same inode is overwritten.
        """
        for file, saved_key in self._files.items():
            current_key = _get_stat_key(file)
            overwritten = (
                file.suffix in _MEMORY_MAPPED_SUFFIXES
                and current_key is not None
                and saved_key is not None
                and current_key[0] == saved_key[0]
            )
            if current_key != saved_key and (overwritten or not is_loaded):
                raise ModelError(f"{file} has changed since {self.name} was opened. Load the model again.")
        if self.base:
            self.base.check_unchanged(is_loaded)

    def _list_local_files(self) -> list[Path]:
        if not self.repo.is_local:
            return []
        if self.gguf:
            return self.gguf.paths
        files = sorted(Path(self.repo.location, self.repo.subfolder).iterdir())
        return [
            file
            for file in files
            if file.suffix in _CHECKPOINT_SUFFIXES and not file.name.startswith("train")
        ]

    @cached_property
    def _auto_class(self) -> Any:
        """Return the class that loads the weights. An adapter's keys depend on the class it was trained with."""
        default = get_auto_class(self.config)
        has_text_only_class = (
            default is transformers.AutoModelForImageTextToText
            and type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        if not (self.base and has_text_only_class):
            return default
        with translate_load_errors(self.name, InputError), self.restrict_hub_kernels():
            from lmppl.models.neural.loading.adapters import count_matching_tensors, read_adapter_tensors

            names = list(read_adapter_tensors(self.repo))
            return max(
                (default, transformers.AutoModelForCausalLM),
                key=lambda auto_class: count_matching_tensors(
                    create_meta_model(auto_class, self.config, self.trust_remote_code), names
                ),
            )

    def load(self, device: torch.device, dtype: torch.dtype | None) -> torch.nn.Module:
        """Load the model in `dtype`, or in its stored dtype if `dtype` is None or float32 would fill `device`."""
        with translate_load_errors(self.name, ModelError), self.restrict_hub_kernels():
            return load_model(self, self._auto_class, device, dtype)

    def restrict_hub_kernels(self) -> AbstractContextManager[None]:
        """Return a context for code that builds or first runs the model. It blocks kernels that are not trusted."""
        return nullcontext() if self.trust_remote_code else block_hub_kernels(self.name)


def _get_stat_key(file: Path) -> tuple[int, int, int] | None:
    """Return the inode, size and modification time of `file`, or None if it is missing."""
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
