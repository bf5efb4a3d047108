"""Write the list of records that `--skip-bad` skipped."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from lmppl.errors import BadRecordError
from lmppl.utils.file_io import open_atomic_writer


class SkippedRecordWriter:
    """Write each record's location and error as JSON Lines. Without skipped records, there is no file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spool = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 (closed by `finish`)

    def add(self, errors: Iterable[BadRecordError]) -> None:
        self._spool.writelines(json.dumps(error.to_dict()).encode() + b"\n" for error in errors)

    def finish(self) -> None:
        with self._spool:
            if not self._spool.tell():
                self.path.unlink(missing_ok=True)
                return
            self._spool.seek(0)
            with open_atomic_writer(self.path) as file:
                shutil.copyfileobj(self._spool, file)
