import atexit
import gc
import io
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from lmppl.cli import main
from lmppl.utils.hub import MAX_TIMEOUT

# Their tests cover concurrent batches: the scores, their order, and their interruption.
MULTITHREADED_DIRECTORIES = {
    Path(__file__).parent / name for name in ("models/neural", "storage", "utils", "windowing")
}

# A background job ignores Ctrl-C, and so would the commands that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The peers need the limit that lmppl puts on this.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), MAX_TIMEOUT))

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer

gc.set_threshold(200_000)  # as in the command; a full collection takes a second with every library imported

settings.register_profile("lmppl", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("lmppl")


def pytest_collection_finish():
    """Exclude the objects of the imported libraries from garbage collection."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report them as leaks


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Schedule by file, but give the files that import `preloaded` to one worker, which starts its server once."""
    from xdist.scheduler import LoadFileScheduling

    if config.getoption("dist") != "loadfile":
        return None
    preloading_files = {
        path.relative_to(config.rootpath).as_posix()
        for path in Path(__file__).parent.rglob("test_*.py")
        if "\nfrom preloaded import " in path.read_text("utf-8")
    }

    class Scheduler(LoadFileScheduling):
        def _split_scope(self, nodeid):
            path = super()._split_scope(nodeid)
            return "preloaded" if path in preloading_files else path

    return Scheduler(config, log)


@pytest.fixture(autouse=True, scope="session")
def second_thread():
    """Keep a thread alive, so that workers come from a fork server whichever tests ran before.

    The tests that start the command in a new process cover the direct fork.
    """
    threading.Thread(target=threading.Event().wait, daemon=True).start()


@pytest.fixture(autouse=True)
def single_torch_thread(request):
    """Outside `MULTITHREADED_DIRECTORIES`, run torch on one thread, which takes 15% less CPU time."""
    if "torch" not in sys.modules or request.path.parent in MULTITHREADED_DIRECTORIES:
        yield
        return
    import reference

    with reference.use_single_thread():
        yield


@pytest.fixture(autouse=True)
def reset_accelerator():
    """The first `Accelerator` or `Trainer` of a process would fix the precision of all later ones."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def corpora():
    """The directory of public corpora that the checks against published values need."""
    directory = os.environ.get("LMPPL_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("LMPPL_TEST_DATA does not name the directory of public corpora")
    return Path(directory)


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def results(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)["results"]

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]


@pytest.fixture(scope="session")
def cli():
    """Run the command in this process, or with `process=True` (and perhaps `stdin`) in a new one."""

    def run(*arguments, process=False, stdin=None):
        arguments = list(map(str, arguments))
        if process:
            command = [sys.executable, "-m", "lmppl", *arguments]
            process_result = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
            return Outcome(process_result.returncode, process_result.stdout, process_result.stderr)
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch("sys.argv", ["lmppl", *arguments]),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as stop,
        ):
            main()
        return Outcome(stop.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The directory of a tiny random Llama."""
    import tiny

    return tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def real():
    """Load a Hub checkpoint in float32, with its tokenizer. Only the latest stays in memory."""
    import torch
    import transformers

    @lru_cache(maxsize=1)
    def load(name, auto="AutoModelForCausalLM"):
        model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
        return model.eval(), transformers.AutoTokenizer.from_pretrained(name)

    return load


@pytest.fixture
def tuned():
    """Apply the long-job optimizations immediately, even one that autotuning would reject on this CPU."""
    with (
        mock.patch("lmppl.models.neural.optimizations.base.MIN_TOKEN_COUNT", 0),
        mock.patch(
            "lmppl.models.neural.optimizations.cpu.blocked_attention._is_kernel_faster", return_value=True
        ),
    ):
        yield


@pytest.fixture
def model_runners():
    """Record the `ModelRunner` that scores each batch of text, in order."""
    from lmppl.models.neural.session import TorchSession

    recorded, launch = [], TorchSession._launch_batch
    with mock.patch.object(
        TorchSession,
        "_launch_batch",
        lambda session, runners, *args: recorded.append(runners[0]) or launch(session, runners, *args),
    ):
        yield recorded
