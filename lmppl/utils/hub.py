"""The files of a checkpoint, in a directory or on the Hugging Face Hub, without importing transformers."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from lmppl.errors import InputError, suggest_name, summarize_error
from lmppl.utils.file_io import expand_path

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# A cached checkpoint has one of these.
_MARKER_FILES = ("config.json", "adapter_config.json", "tokenizer.json")
_WEIGHT_MARKER_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_WEIGHT_FILE = re.compile(r"(?!consolidated)[^/]*\.safetensors")  # Mistral's own copy is never read
_SMALL_FILE = re.compile(
    r"(?!train)[^/]*\.(json|txt|jinja|model|spm|codes|tiktoken)|additional_chat_templates/.*"
)
# A tokenizer would still load without one of these, but with other ids.
TOKENIZER_DEFINITION_FILES = ("tokenizer.json", "tokenizer_config.json")
MAX_FETCHED_BYTES = 1 << 24  # of files that loading may not need
MAX_TIMEOUT = 86_400  # seconds; a much larger timeout overflows in huggingface_hub
_UNREACHABLE = "it is offline, overloaded or unreachable"
BUILT_IN_NAMES = {"model": "uniform, ngram:N, lda:K", "tokenizer": "word, char, byte"}


@dataclass(frozen=True)
class Repository:
    location: str  # a directory or a Hub id
    revision: str | None
    role: str  # "model" or "tokenizer", for error messages
    offline: bool = False  # True if only the local cache is used
    subfolder: str = ""
    is_fully_cached: bool = False  # True if the Hub's listing has shown that every needed file is cached

    @classmethod
    def parse(cls, name: str, role: str = "model") -> Self:
        if (path := expand_path(name)).is_dir():
            return cls(str(path), None, role)
        location, _, revision = name.partition("@")
        repo = cls(location, revision or None, role)
        if repo.is_local:
            raise InputError(f"{location} is a directory, which has no revisions. Drop @{revision}.")
        if not is_hub_id(location):
            raise repo._create_missing_repo_error("it is neither a directory nor a Hub id")
        return replace(repo, offline=not _is_hub_reachable(location))

    @classmethod
    def from_model_name(cls, name: str, subfolder: str = "") -> Self:
        if name.lower().endswith(".gguf"):
            repo = replace(cls.parse(str(Path(name).parent)), subfolder=subfolder)
            return repo.pin_revision(Path(name).name)
        repo = replace(cls.parse(name), subfolder=subfolder).pin_revision(
            "config.json", "adapter_config.json"
        )
        return repo if subfolder else repo._prefetch_small_files()

    def pin_revision(self, *files: str) -> Self:
        """Pin the commit of the first of `files` that exists, so that other files match it and need no request."""
        path = self.require_file(*files)
        # The cache names a snapshot directory after its commit.
        return (
            self
            if self.is_local
            else replace(self, revision=path.parents[len(Path(self.subfolder).parts)].name)
        )

    def _prefetch_small_files(self) -> Self:
        """If the weights are cached, download the remaining small files and switch to offline mode.

        One listing replaces the request that transformers makes for each optional file.
        """
        if self.is_local or self.offline or not any(map(self._is_cached, _WEIGHT_MARKER_FILES)):
            return self
        from huggingface_hub import HfApi

        with suppress(Exception):  # transformers then makes its own requests
            listing = HfApi().list_repo_tree(self.location, recursive=True, revision=self.revision)
            sizes = {entry.path: getattr(entry, "size", 0) for entry in listing}
            weights, others = (
                list(filter(pattern.fullmatch, sizes)) for pattern in (_WEIGHT_FILE, _SMALL_FILE)
            )
            missing_bytes = sum(sizes[name] for name in others if not self._is_cached(name))
            if weights and all(map(self._is_cached, weights)) and missing_bytes <= MAX_FETCHED_BYTES:
                small_files = list(map(self.require_file, others))
                for name in set(TOKENIZER_DEFINITION_FILES) - sizes.keys():
                    self.find_file(name)  # the cache records that it is absent
                # A checkpoint's custom code can be in another repository.
                has_code = any(
                    b'"auto_map"' in path.read_bytes() for path in small_files if "config" in path.name
                )
                return replace(self, offline=not has_code, is_fully_cached=True)
        return self

    def _is_cached(self, file: str) -> bool:
        return isinstance(self._look_up_cache(file), str)

    def _look_up_cache(self, file: str) -> Any:
        """Return the cached path of `file`, a marker if the Hub has reported it absent, or else None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.location, self._get_path(file), revision=self.revision)

    def _get_path(self, file: str) -> str:
        return Path(self.subfolder, file).as_posix()

    def _is_known_absent(self, file: str) -> bool:
        """Return True if the cache shows that the pinned commit has no such file."""
        from huggingface_hub import errors, get_cached_repo_tree

        if not re.fullmatch("[0-9a-f]{40}", self.revision or ""):  # a branch may have gained the file
            return False
        if (cached := self._look_up_cache(file)) is not None:
            return not isinstance(cached, str)
        try:
            listing = get_cached_repo_tree(self.location, revision=self.revision)
        except errors.CachedRepoTreeNotFoundError:
            return False
        return all(entry.path != self._get_path(file) for entry in listing)

    def check_available(self, *files: str) -> None:
        """Raise `InputError` if one of `files` may exist on the Hub, but can't be downloaded now.

        With HF_HUB_OFFLINE, the user has declared the cache complete.
        """
        if self.is_local or self.is_fully_cached:
            return
        from huggingface_hub import is_offline_mode

        for file in files:
            if not (
                self.find_file(file) or not self.offline or self._is_known_absent(file) or is_offline_mode()
            ):
                raise self._create_unavailable_error(file, _UNREACHABLE)

    def _create_unavailable_error(self, file: str, cause: str) -> InputError:
        return InputError(
            f"Can't download {self._get_path(file)} of {self.location} from the Hub ({cause}), and it is not cached. "
            "Retry later, or set HF_HUB_OFFLINE=1 if the checkpoint has no such file."
        )

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_dir()

    @property
    def download_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `hf_hub_download` and `from_pretrained`."""
        options = {"revision": self.revision, "local_files_only": self.offline}
        return options | ({"subfolder": self.subfolder} if self.subfolder else {})

    def find_file(self, file: str) -> Path | None:
        """Return the local path of `file`, downloading it if necessary, or None if the checkpoint has no such file."""
        if self.is_local:
            return path if (path := Path(self.location, self.subfolder, file)).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        if self._is_known_absent(file):
            return None
        try:
            return Path(hf_hub_download(self.location, file, **self.download_options))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise InputError(
                f"{self.location} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.location} has no revision {self.revision!r}. Check the name.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self._create_missing_repo_error(
                "the Hub has none, or it is private and needs `hf auth login`"
            ) from None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            responses = (getattr(source, "response", None) for source in (error, error.__cause__))
            if any(getattr(response, "status_code", None) == 404 for response in responses):
                return None  # from a mirror, which sends no error code
            cause = _UNREACHABLE if self.offline else summarize_error(error.__cause__ or error)
            if any(map(self._is_cached, _MARKER_FILES)):
                if self.offline:  # `check_available` distinguishes an absent file from an uncached one
                    return None
                raise self._create_unavailable_error(file, cause) from None
            raise self._create_missing_repo_error(
                f"it is not cached, and the Hub does not serve it ({cause})"
            ) from None

    def require_file(self, *files: str) -> Path:
        """Return the path of the first of `files` that exists, or raise `InputError`."""
        for file in files:
            if path := self.find_file(file):
                return path
        self.check_available(files[0])
        raise self._create_missing_repo_error(f"it has no {self._get_path(files[0])}")

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.find_file(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InputError(f"{path} is invalid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise InputError(
                f"{path} must be a JSON object, not {json.dumps(content)[:40]}. Restore the file."
            )
        return content

    def _create_missing_repo_error(self, reason: str) -> InputError:
        hint = suggest_name(self.location.lower(), BUILT_IN_NAMES[self.role].split(", "))
        if any(expand_path(self.location).glob("checkpoint-*/")):  # a Trainer's output directory
            hint = f" To score its checkpoints, name {os.path.join(self.location, 'checkpoint-*')!r}."
        hint = hint or f" Name a Hub id, a directory, or one of {BUILT_IN_NAMES[self.role]}."
        return InputError(f"No {self.role} {self.location!r}: {reason}.{hint}")


def is_hub_id(name: str) -> bool:
    """Return True if `name` has the form [owner/]name."""
    return bool(_HUB_ID.fullmatch(name))


def is_cached(name: str) -> bool:
    """Return True if `name` is a Hub id whose config is in the local cache."""
    if Path(name).exists() or not is_hub_id(location := name.partition("@")[0]):
        return False
    from huggingface_hub import errors

    try:
        return Repository(location, None, "model")._is_cached(_MARKER_FILES[0])
    except errors.HFValidationError:
        return False


def _is_hub_reachable(location: str) -> bool:
    """Probe the Hub once, because huggingface_hub would retry each uncached optional file for minutes."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
    try:
        get_hf_file_metadata(hf_hub_url(location, _MARKER_FILES[0]), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # huggingface_hub 1.x and 2.x use different HTTP libraries
        if isinstance(error, errors.HfHubHTTPError):  # an overloaded or failing Hub counts as unreachable
            return error.response.status_code not in (408, 429, *range(500, 600))
        return isinstance(error, errors.HFValidationError)
    return True
