"""lmppl's exception types, and helpers for error messages."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

MAX_LISTED_NAMES = 3


class LmpplError(Exception):
    """An expected failure with a one-line message. The command exits with status 1."""

    def __str__(self) -> str:
        return redact_credentials(super().__str__())


class InputError(LmpplError, ValueError):
    """Bad usage or input. The message names the cause and the remedy; the command exits with status 2."""


class ModelError(InputError):
    """An error raised when a model's weights are loaded. The job continues with its other models."""


class BadRecordError(InputError):
    """An error in one record. `location` and `number` identify the record, such as `a.csv, line` 3."""

    def __init__(self, location: str, number: int, cause: str) -> None:
        super().__init__(location, number, cause)
        self.location, self.number, self.cause = location, number, cause

    def __str__(self) -> str:
        return f"{self.location} {self.number}: {self.cause}"

    def to_dict(self) -> dict[str, str]:
        return {"place": f"{self.location} {self.number}", "cause": self.cause}

    def with_skip_hint(self) -> "BadRecordError":
        return BadRecordError(self.location, self.number, f"{self.cause} --skip-bad skips such records.")


class VocabularyMismatchError(BadRecordError):
    """A token id is outside the vocabulary. The usual cause is the wrong tokenizer, which skipping would hide."""

    def with_skip_hint(self) -> BadRecordError:
        return self


class GateError(LmpplError):
    """A failure of `fail_if_worse`. Every model was scored, and `results` holds the results."""

    def __init__(self, message: str, results: list[Any] | None = None) -> None:
        super().__init__(message)
        self.results = results or []


class RegressionError(GateError):
    """A later model's verdict is `worse`. The command exits with status 3."""


class IncomparableError(GateError, InputError):
    """A later model has no verdict. The command exits with status 2."""


def create_missing_package_error(purpose: str, package: str) -> InputError:
    return InputError(f"{purpose} needs a package that is not installed. Run `pip install {package}`.")


def redact_credentials(text: str) -> str:
    """Remove the password and the query string, which can contain a signed token, from every URL in `text`."""
    text = re.sub(r"(?<=://)([^/\s:]*:)?[^/\s]*@", r"\1***@", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*[^\s'\".,:)]", r"\1", text)


def format_names(names: Sequence[str], total_count: int | None = None) -> str:
    """Return "a, b, c and N more". Pass `total_count` if `names` holds only the first names."""
    rest_count = (len(names) if total_count is None else total_count) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {rest_count:,} more" if rest_count > 0 else "")


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest match to `name`, or "" if there is none."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, redacted and truncated for use in another message."""
    lines = str(error).strip().splitlines()
    return redact_credentials(lines[0])[:300] if lines else type(error).__name__
