"""Directories that `save_to_disk` wrote. Their Arrow files are filtered as any others, and their metadata updated."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lmppl.data.corpus import PathList
from lmppl.data.formats.base import AddedFields
from lmppl.data.sources.hf_datasets import choose_split
from lmppl.errors import InputError, summarize_error
from lmppl.filtering.staging import StagedFile
from lmppl.utils.file_io import expand_path
from lmppl.utils.hashing import compute_short_hash

SPLITS_FILENAME, STATE_FILENAME, INFO_FILENAME = "dataset_dict.json", "state.json", "dataset_info.json"


@dataclass(frozen=True)
class SavedDataset:
    """A `Dataset`, or one split of a `DatasetDict`."""

    split: str | None  # None for a `Dataset`
    paths: PathList  # of its Arrow files, in order
    state: dict[str, Any]
    info: dict[str, Any]

    @classmethod
    def read(cls, name: str, split: str | None) -> Self:
        directory = expand_path(name)
        try:
            if (directory / SPLITS_FILENAME).is_file():
                splits = json.loads((directory / SPLITS_FILENAME).read_bytes())["splits"]
                if not split and len(splits) > 1:
                    raise InputError(
                        f"{name} has several splits. Choose one with --split: {', '.join(splits)}."
                    )
                split = choose_split(dict(zip(splits, splits, strict=True)), name, split)
            else:
                split = None
            directory /= split or ""
            state = dict(json.loads((directory / STATE_FILENAME).read_bytes()))
            info = dict(json.loads((directory / INFO_FILENAME).read_bytes()))
            paths = PathList(str(directory / entry["filename"]) for entry in state["_data_files"])
            # `split` becomes the name of a subdirectory of the output.
            if split and (Path(split).name != split or split == ".."):
                raise ValueError(f"invalid split name {split!r}")
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{name} is not a valid saved dataset ({summarize_error(error)}). Run save_to_disk again."
            ) from None
        if not paths:
            raise InputError(f"{name} has no rows. Check the dataset, and --split.")
        return cls(split, paths, state, info)

    @property
    def output_prefix(self) -> str:
        return f"{self.split}/" if self.split else ""

    def create_metadata_files(
        self, arrow_files: Sequence[StagedFile], added_fields: AddedFields
    ) -> dict[str, bytes]:
        """Return the JSON files, by output name, with which `load_from_disk` reads `arrow_files`."""
        features = self.info.get("features") and self.info["features"] | {
            name: {"dtype": "int64" if field_type is int else "float64", "_type": "Value"}
            for name, field_type in added_fields.items()
        }
        state = self.state | {
            "_data_files": [{"filename": file.name.removeprefix(self.output_prefix)} for file in arrow_files],
            # `datasets` finds the cached result of a `map` by this.
            "_fingerprint": compute_short_hash(" ".join(file.content.xxh3_128 for file in arrow_files)),
        }
        files = {
            self.output_prefix + INFO_FILENAME: self.info | {"features": features},
            self.output_prefix + STATE_FILENAME: state,
        }
        if self.split:
            files[SPLITS_FILENAME] = {"splits": [self.split]}
        return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
