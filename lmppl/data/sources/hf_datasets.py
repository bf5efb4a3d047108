"""Datasets of the `datasets` library, on the Hub or saved to disk."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmppl.config.settings import DataSettings
from lmppl.data.formats.detection import FORMAT_BY_EXTENSION, TEXT_EXTENSIONS
from lmppl.errors import InputError, summarize_error
from lmppl.utils.file_io import get_extension
from lmppl.utils.hub import is_hub_id


def is_hub_dataset(name: str, directory: Path = Path()) -> bool:
    """Return True if `name` has the form owner/name[@revision] and cannot be a mistyped relative path."""
    repo = name.partition("@")[0]
    if len(name) > 200 or "/" not in repo or not is_hub_id(repo) or (directory / name).parent.exists():
        return False
    return get_extension(name) not in {*FORMAT_BY_EXTENSION, *TEXT_EXTENSIONS, ".md"}


def is_saved_dataset(name: str) -> bool:
    marker_sets = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    directory = os.path.expanduser(name)
    return any(all(os.path.isfile(f"{directory}/{file}") for file in markers) for markers in marker_sets)


def open_dataset(name: str, settings: DataSettings) -> Any:
    """Load one split of a Hub dataset, or of one written by `save_to_disk`."""
    import datasets

    try:
        if is_saved_dataset(name):
            return choose_split(datasets.load_from_disk(os.path.expanduser(name)), name, settings.split)
        repo, _, revision = name.partition("@")
        builder = datasets.load_dataset_builder(repo, settings.subset, revision=revision or None)
        splits = builder.config.data_files or builder.as_streaming_dataset()
        is_slice = "[" in (settings.split or "") or "+" in (settings.split or "")  # such as test[:10%]
        split = (
            settings.split
            if is_slice
            else choose_split({str(s): str(s) for s in splits}, name, settings.split)
        )
        return datasets.load_dataset(
            repo, settings.subset, split=split, revision=revision or None, streaming=settings.streaming
        )
    except InputError:
        raise
    except Exception as error:  # the Hub client, the builders and the file systems share no base class
        if choices := re.search(r"(?:available configs|Available): (\[.*?\])", str(error)):
            raise InputError(f"Choose a configuration of {name} with --subset: {choices[1]}.") from None
        reason = (
            "not found, or unreachable" if isinstance(error, FileNotFoundError) else summarize_error(error)
        )
        raise InputError(
            f"{name!r} is neither a local file nor a loadable Hub dataset ({reason}). Check the name."
        ) from None


def choose_split(splits: Any, name: str, split: str | None) -> Any:
    if not isinstance(splits, Mapping):
        return splits
    split = split or (next(iter(splits)) if len(splits) == 1 else "test")
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}. Choose with --split: {', '.join(splits)}.")
    return splits[split]
