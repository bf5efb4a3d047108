"""Load a PEFT adapter onto its base model."""

from collections.abc import Iterable
from typing import Any

import peft
import torch

from lmppl.errors import ModelError, format_names
from lmppl.utils.hub import Repository


def read_adapter_tensors(repo: Repository) -> dict[str, torch.Tensor]:
    return peft.load_peft_weights(_download_adapter(repo), device="cpu")


def _download_adapter(repo: Repository) -> str:
    """Return the adapter's local directory. Given a Hub id, peft would query the Hub even if the files are cached."""
    return str(repo.require_file("adapter_model.safetensors", "adapter_model.bin").parent)


def count_matching_tensors(model: torch.nn.Module, names: Iterable[str]) -> int:
    """Count the adapter tensors among `names` that belong to a module of `model` that has weights."""
    owners = {name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False)}
    paths = (name.removeprefix("base_model.model.").split(".") for name in names)
    return sum(any(".".join(path[:length]) in owners for length in range(1, len(path))) for path in paths)


def load_adapter(model: Any, repo: Repository) -> torch.nn.Module:
    """Load the adapter. If it was trained with added tokens, first resize the base model's embeddings to match."""
    state_dict = read_adapter_tensors(repo)
    input_embeddings, output_embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    input_vocab_size, output_vocab_size = (
        _get_saved_vocab_size(model, module, state_dict) for module in (input_embeddings, output_embeddings)
    )
    if (vocab_size := input_vocab_size or output_vocab_size) and vocab_size != len(input_embeddings.weight):
        is_tied = output_embeddings.weight is input_embeddings.weight
        if input_vocab_size != output_vocab_size and not is_tied:
            raise ModelError(
                f"{repo.location} adds tokens, but holds only one of its embeddings and its head, so the other "
                "would be random. Save it with save_embedding_layers=True."
            )
        with torch.random.fork_rng(devices=[]):  # the new rows are randomly initialized, then overwritten
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
    directory = _download_adapter(repo)
    adapted = peft.PeftModel.from_pretrained(model, directory, strict_adapter_check="ignore")
    # Only `load_adapter` returns the keys that did not match.
    load_result = adapted.load_adapter(directory, "default", strict_adapter_check="ignore")
    names_by_kind = {
        "missing": load_result.missing_keys,
        "unexpected": _exclude_redundant_tensors(load_result.unexpected_keys, state_dict),
    }
    if details := [f"{kind} {format_names(sorted(names))}" for kind, names in names_by_kind.items() if names]:
        raise ModelError(
            f"The tensors of the adapter {repo.location} do not match its base model: {'; '.join(details)}. "
            "Check base_model_name_or_path and target_modules in its adapter_config.json."
        )
    return adapted


def _exclude_redundant_tensors(unused_names: list[str], state_dict: dict[str, torch.Tensor]) -> list[str]:
    """Exclude the second copy that peft saves of a trained embedding or LM head, and of their tied added tokens."""
    used_tensors = [tensor for name, tensor in state_dict.items() if name not in unused_names]

    def is_redundant(name: str) -> bool:
        is_copy = name in state_dict and name.endswith((".modules_to_save.weight", ".trainable_tokens_delta"))
        return is_copy and any(torch.equal(state_dict[name], tensor) for tensor in used_tensors)

    return [name for name in unused_names if not is_redundant(name)]


def _get_saved_vocab_size(model: Any, module: Any, state_dict: dict[str, torch.Tensor]) -> int | None:
    name = next((name for name, candidate in model.named_modules() if candidate is module), None)
    suffixes = tuple(f".{name}{part}.weight" for part in ("", ".base_layer", ".token_adapter.base_layer"))
    return next((len(weight) for key, weight in state_dict.items() if key.endswith(suffixes)), None)
