"""The output directory of `lmppl filter`. Its manifest decides which files a run may replace or remove."""

import logging
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

from lmppl.data.read_stats import MAX_LISTED_ITEMS
from lmppl.data.snapshots import get_stat_key
from lmppl.data.sources.filesystem import HTTP_PREFIXES, DataFile, is_url, open_filesystem
from lmppl.data.sources.manifest import Manifest
from lmppl.errors import InputError, LmpplError, redact_credentials
from lmppl.filtering.directories import LocalDirectory, OutputDirectory, RemoteDirectory
from lmppl.filtering.staging import STAGING_DIRECTORY, StagedFile, StagingArea
from lmppl.utils.file_io import get_cache_directory
from lmppl.utils.hashing import compute_short_hash
from lmppl.utils.host import map_in_threads
from lmppl.utils.output_paths import (
    EARLIER_DIRECTORY,
    FILTER_MANIFEST_PATH,
    FILTER_METADATA_DIRECTORY,
    PathName,
    create_file_exists_error,
    create_input_overwrite_error,
    to_local_path,
)


class FilterDestination:
    def __init__(self, name: PathName) -> None:
        url = str(name).rstrip("/") if is_url(name) else None
        self.name = redact_credentials(os.fspath(name))
        self._directory: OutputDirectory
        if url is None:
            root = to_local_path(name).absolute()
            self._directory = LocalDirectory(root)
        elif url.startswith(HTTP_PREFIXES):
            raise InputError(
                f"Can't write to the web server of {url}. Name a directory, or a URL such as s3://."
            )
        else:  # scores are stored on a file system, which has locks and renames
            root = get_cache_directory() / f"filter-{compute_short_hash(self.name.rstrip('/'))}"
            self._directory = RemoteDirectory(url)
        self.work_directory = root / FILTER_METADATA_DIRECTORY
        self._staging = StagingArea(root / STAGING_DIRECTORY, url, self.name.rstrip("/"))
        self._verified_keys: set[tuple[str, str | None]] = set()  # name and stat key, to hash each file once

    @contextmanager
    def open_staging_area(self) -> Iterator[StagingArea]:
        """Create an empty staging area, and remove it on exit. The caller must hold the directory's lock."""
        self._clear_staging_area()  # a killed run may have left files
        self._staging.directory.mkdir(exist_ok=True)
        try:
            self._staging.stage_file(FILTER_MANIFEST_PATH, lambda _: None)  # fail before scoring if read-only
            yield self._staging
        finally:
            with suppress(LmpplError):  # an unreachable server must not hide the original error
                self._clear_staging_area()

    def check_outputs(self, names: Sequence[str], inputs: Iterable[str], overwrite: bool) -> Manifest:
        """Raise InputError if writing `names` would replace or remove one of `inputs`, or a user's file.

        Return the part of the manifest whose files exist and are unchanged.
        """
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"Two inputs are named {duplicates[0]}. Name the directory that contains both, "
                "or filter them into separate directories."
            )
        manifest_file = self._directory.find_files([FILTER_MANIFEST_PATH]).get(FILTER_MANIFEST_PATH)
        stored = Manifest.read(manifest_file) if manifest_file else Manifest()
        files = self._directory.find_files({*names, *stored.contents, *stored.unverified_names})
        are_outputs = map_in_threads(lambda file: self._matches_manifest(file, stored), files.values())
        verified_names = [name for name, is_output in zip(files, are_outputs, strict=True) if is_output]
        manifest = Manifest(
            {name: stored.contents[name] for name in verified_names}, stored.unverified_names & files.keys()
        )
        managed_names = {*verified_names, *manifest.unverified_names}
        affected_names = sorted(files.keys() & {*names, *managed_names})
        input_identities = set(map(_get_file_identity, inputs)) if affected_names else set()
        for name in affected_names:
            if _get_file_identity(files[name].location or "") in input_identities:
                raise create_input_overwrite_error(files[name].name)
        if not overwrite and (user_names := [name for name in affected_names if name not in managed_names]):
            raise create_file_exists_error(files[user_names[0]].name)
        for name in names:
            self._directory.check_path(name, managed_names)
        return manifest

    def publish_files(self, staged_files: Sequence[StagedFile], previous: Manifest) -> list[str]:
        """Replace the files of `previous` with `staged_files`, and return the names that no longer exist.

        Until the last file is moved, the manifest lists both versions, so a killed run leaves no unlisted file.
        """
        self._back_up_files(sorted(previous.unverified_names))
        contents = {file.name: file.content for file in staged_files}
        pending = {name: [*previous.contents.get(name, ()), content] for name, content in contents.items()}
        self._write_manifest(Manifest(previous.contents | pending))
        stale_names = sorted(previous.contents.keys() - contents.keys())
        for name in stale_names:
            self._directory.remove_file(name)
        list(
            map_in_threads(lambda file: self._directory.move_file(file.staged_name, file.name), staged_files)
        )
        published = self._directory.find_files(contents)
        current = {
            name: [replace(contents[name], version=published[name].version)] for name in sorted(published)
        }
        self._write_manifest(Manifest(current))
        return stale_names

    def list_other_files(self, output_names: set[str]) -> list[str]:
        """Return the first visible files that are not among `output_names`."""
        names = (name for name in self._directory.iter_visible_names() if name not in output_names)
        return list(islice(names, MAX_LISTED_ITEMS))

    def _matches_manifest(self, file: DataFile, manifest: Manifest) -> bool:
        key = file.relative_path, get_stat_key(file)
        is_output = key in self._verified_keys or manifest.has_file(file.relative_path, file)
        if is_output and key[1]:
            self._verified_keys.add(key)
        return is_output and file.relative_path in manifest.contents

    def _back_up_files(self, names: Sequence[str]) -> None:
        """Move files that lmppl 0.2 listed only by name. They are not removed, as one may now be a user's."""
        directory = f"{FILTER_METADATA_DIRECTORY}/{EARLIER_DIRECTORY}-{uuid.uuid4().hex[:8]}"
        for name in names:
            self._directory.move_file(name, f"{directory}/{name}.bak")
            self._directory.remove_file(name)
        if names:
            logging.getLogger("lmppl").warning(
                "The output of lmppl 0.2 has no checksums, so it was moved to %s/%s. Remove that to free its space.",
                self._staging.output_name,
                directory,
            )

    def _write_manifest(self, manifest: Manifest) -> None:
        staged = self._staging.stage_file(
            FILTER_MANIFEST_PATH, lambda stream: stream.write(manifest.serialize())
        )
        self._directory.move_file(staged.staged_name, staged.name)

    def _clear_staging_area(self) -> None:
        shutil.rmtree(self._staging.directory, ignore_errors=True)
        if isinstance(self._directory, RemoteDirectory):
            self._directory.remove_files_below(STAGING_DIRECTORY)


def _get_file_identity(location: str) -> object:
    """Return a value that is equal for all paths and URLs of the same file."""
    if is_url(location):
        with open_filesystem(location) as (filesystem, path):
            if "local" not in filesystem.protocol:
                return type(filesystem), path
        location = path
    try:
        stat = os.stat(os.path.expanduser(location))
    except (OSError, ValueError):
        return location
    return stat.st_dev, stat.st_ino
