"""Parse YAML job files into a `Job`, with line numbers in error messages."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from lmppl.config.job import Job, JobEntry, Sweep
from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import SettingError, Settings, get_setting_names
from lmppl.data.corpus import PathList
from lmppl.data.sources.filesystem import expand_checkpoint_glob, is_url
from lmppl.data.sources.hf_datasets import is_hub_dataset
from lmppl.errors import InputError, suggest_name, summarize_error
from lmppl.utils.file_io import open_bytes
from lmppl.utils.output_paths import to_local_path
from lmppl.utils.text_decoding import read_blocks

MAX_JOB_CHARS = 1 << 18
MAX_DEPTH = 8
_JOB_KEYS = ("models", "data", "output")
# For these, a list is one value, not a sweep.
_LIST_SETTINGS = get_setting_names(SettingFlag.REPEATABLE) | {"mix_weights"}

KeyPath = tuple[str | int, ...]  # the keys and indices that lead to a value


def read_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]) -> Job:
    """Parse a job. Paths in a file are relative to it, and paths in `overrides` to the working directory."""
    if isinstance(source, Mapping):
        parser, content = _JobParser(Path(), "The job", {}), source
    else:
        content, lines = _load_yaml(Path(source))
        parser = _JobParser(Path(source).parent, os.fspath(source), lines)
    if isinstance(content, Mapping):
        content = {key: value for key, value in content.items() if key not in overrides}
    override_parser = _JobParser(Path(), "", {}, is_trusted=True)
    parts, overridden_parts = parser.parse_job(content), override_parser.parse_job(overrides)
    settings = parts.pop("settings") | overridden_parts.pop("settings")
    parts |= overridden_parts
    for key in ("models", "data"):
        if not parts.get(key):
            raise InputError(f"{parser.name} has no {key}. Add `{key}:` with a list.")
    key_paths = {
        key_path[-1]: key_path for key_path in reversed(parser.lines) if key_path[-1] not in overrides
    }
    return Job(
        parts["models"],
        parts["data"],
        settings,
        parts.get("output"),
        lambda name: parser.format_location(key_paths[name]) if name in key_paths else "",
    )


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` arguments, with each value as YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            raise InputError(f"{argument!r} is not an override. Use KEY=VALUE, such as stride=512.")
        overrides[key.lstrip("-").replace("-", "_")] = _parse_yaml(value, f"The value of {key}")[0]
    return overrides


def _load_yaml(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    text = ""
    with open_bytes(path) as stream:
        for block in read_blocks(stream, path):
            if len(text := text + block) > MAX_JOB_CHARS:
                raise InputError(
                    f"{path} is over {MAX_JOB_CHARS:,} characters, too long for a job. Split it."
                )
    return _parse_yaml(text, str(path))


def _parse_yaml(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the parsed value, and the line number of each key and list item."""
    lines: dict[KeyPath, int] = {}

    def visit_node(node: yaml.Node, key_path: KeyPath) -> None:
        if len(key_path) > MAX_DEPTH or len(lines) > MAX_JOB_CHARS:  # aliases can expand exponentially
            raise InputError(f"{name}, line {node.start_mark.line + 1}: too deep or too large for a job.")
        children: list[tuple[Any, yaml.Node, yaml.Node]] = []
        if isinstance(node, yaml.MappingNode):
            children = [(k.value if isinstance(k, yaml.ScalarNode) else None, k, v) for k, v in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for key, key_node, child in children:
            line = key_node.start_mark.line + 1
            if key is None or (*key_path, key) in lines:
                raise InputError(f"{name}, line {line}: the key {key!r} is given twice, or is not a scalar.")
            lines[*key_path, key] = line
            visit_node(child, (*key_path, key))

    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return None, lines
        visit_node(root, ())
        return loader.construct_document(root), lines
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: invalid YAML: {error.problem}.") from None
    except Exception as error:  # PyYAML propagates any exception from converting a date or a number
        raise InputError(f"{name}: invalid YAML: {summarize_error(error)}.") from None


class _JobParser:
    """Paths are relative to `directory`. `lines` is empty unless the job comes from a file."""

    def __init__(
        self, directory: Path, name: str, lines: dict[KeyPath, int], is_trusted: bool = False
    ) -> None:
        self.directory, self.name, self.lines, self.is_trusted = directory, name, lines, is_trusted

    def format_location(self, key_path: KeyPath) -> str:
        line = next(
            (self.lines[key_path[:n]] for n in range(len(key_path), 0, -1) if key_path[:n] in self.lines),
            None,
        )
        return f"{self.name}, line {line}: " if line else ""

    def parse_job(self, content: Any) -> dict[str, Any]:
        if not isinstance(content, Mapping):
            raise InputError(
                f"{self.name} is not a job file. A job has the keys `models` and `data`, and settings."
            )
        parts: dict[str, Any] = {"settings": self._parse_settings(content, (), _JOB_KEYS)}
        for key in ("models", "data"):
            if key in content:
                items = content[key] if isinstance(content[key], list | tuple) else [content[key]]
                parts[key] = [
                    entry
                    for index, item in enumerate(items)
                    for entry in self._parse_entries(item, (key, index))
                ]
        if "output" in content:
            output = content["output"]
            parts["output"] = output and self.directory / to_local_path(self._parse_name(output, ("output",)))
        return parts

    def _parse_entries(self, item: Any, key_path: KeyPath) -> list[JobEntry]:
        keys = ("model" if key_path[0] == "models" else "data", "path", "name")
        fields = item if isinstance(item, Mapping) else {keys[0]: item}
        settings = self._parse_settings(fields, key_path, keys)
        source = next((fields[key] for key in keys if fields.get(key) is not None), None)
        if source is None:
            raise InputError(f"{self.format_location(key_path)}This entry has no source. Add `{keys[0]}:`.")
        label = None if fields.get("name") is None else self._parse_name(fields["name"], (*key_path, "name"))
        if not self.lines and not isinstance(source, str | os.PathLike | int | float):
            return [JobEntry(source, label, settings)]  # a Python object
        source = self._parse_name(source, key_path)
        if key_path[0] == "data":
            return [
                JobEntry(self._resolve_data(source), label or (None if source == "-" else source), settings)
            ]
        if (matches := expand_checkpoint_glob(source, self.directory)) is None:
            resolved = self._resolve_if_exists(source)
            return [JobEntry(resolved, label or (source if resolved != source else None), settings)]
        if not matches:
            raise InputError(f"{self.format_location(key_path)}No checkpoint matches {source!r}.")
        return [
            JobEntry(
                self._resolve_path(match),
                f"{label}/{Path(match).name}" if label else str(Path(match)),
                settings,
            )
            for match in matches
        ]

    def _parse_settings(
        self, fields: Mapping[Any, Any], key_path: KeyPath, other_keys: Sequence[str]
    ) -> dict[str, Any]:
        settings = {}
        for key, value in fields.items():
            name, location = str(key).replace("-", "_"), self.format_location((*key_path, key))
            if name in other_keys:
                continue
            if name not in Settings.model_fields:
                hint = (
                    suggest_name(name, [*other_keys, *Settings.model_fields]) or " See `lmppl score --help`."
                )
                raise InputError(f"{location}Unknown key {key!r}.{hint}")
            if name == "trust_remote_code" and not self.is_trusted:
                raise InputError(f"{location}A job can't set trust_remote_code. Pass --trust-remote-code.")
            is_sweep = isinstance(value, list) and name not in _LIST_SETTINGS
            if name == "per" and (is_sweep or key_path):
                raise InputError(f"{location}per takes one value for the whole job. Set it at the top level.")
            if isinstance(value, list) and not value:
                raise InputError(f"{location}{name} is an empty list. Give it a value, or remove the key.")
            try:
                values = [
                    self._parse_value(name, item, (*key_path, key))
                    for item in (value if is_sweep else [value])
                ]
            except SettingError as error:
                raise InputError(f"{location}{error}") from None
            settings[name] = Sweep(values) if is_sweep else values[0]
        return settings

    def _parse_value(self, name: str, value: Any, key_path: KeyPath) -> Any:
        Settings.parse({name: value})
        if value is None or not (self.lines or isinstance(value, str | os.PathLike | list)):
            return value
        if name in ("train", "mix"):
            files = [
                self._resolve_data(self._parse_name(file, key_path))
                for file in (value if isinstance(value, list) else [value])
            ]
            return files[0] if len(files) == 1 else PathList(files)
        return (
            self._resolve_if_exists(self._parse_name(value, key_path))
            if name in get_setting_names(SettingFlag.MAY_BE_PATH)
            else value
        )

    def _parse_name(self, value: Any, key_path: KeyPath) -> str:
        if not isinstance(value, str | os.PathLike) or not (name := os.fspath(value)) or "\0" in name:
            raise InputError(
                f"{self.format_location(key_path)}Expected a name, but found {str(value)[:40]!r}. Put it in quotes."
            )
        return name

    def _resolve_path(self, name: str) -> str:
        return str(self.directory / os.path.expanduser(name))

    def _resolve_if_exists(self, name: str) -> str:
        """Resolve `name` if it exists relative to the job file. Otherwise it is a Hub id or a built-in name."""
        return self._resolve_path(name) if os.path.exists(self._resolve_path(name)) else name

    def _resolve_data(self, name: str) -> str:
        return (
            name
            if name == "-" or is_url(name) or is_hub_dataset(name, self.directory)
            else self._resolve_path(name)
        )
