"""The examples in the README and the docs do, and print, what they say."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest

import lmppl
from lmppl.models.neural.loading.checkpoint import Checkpoint
from lmppl.models.neural.loading.checkpoint_scorer import CheckpointScorer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ("recipes.md", "comparing.md")  # whose shell examples need no files but the samples
SHARED_MODEL = "distilbert/distilgpt2"
NUMBER = re.compile(r"(?<![\w:/-])[-+]?\d[\d,]*\.\d+")


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def parametrize_pages(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if find_code_blocks(p, language)], ids=lambda page: page.name
    )


@pytest.fixture(autouse=True)
def in_samples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "lmppl/samples", tmp_path / "lmppl/samples")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path / "lmppl/samples")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # the docs show float32


@pytest.fixture(autouse=True, scope="module")
def shared_model():
    """Load and validate `SHARED_MODEL` once for each precision, instead of once for each example that names it."""
    load_engine, load_tokenizer, loaded = CheckpointScorer._load_engine, Checkpoint.load_tokenizer, {}

    def load_once(load, owner, *key):
        if owner.name != SHARED_MODEL:
            return load(owner)
        if (load, *key) not in loaded:
            loaded[load, *key] = load(owner)
        return loaded[load, *key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "load_tokenizer", lambda self: load_once(load_tokenizer, self))
        patch.setattr(
            CheckpointScorer, "_load_engine", lambda self: load_once(load_engine, self, self._precision)
        )
        yield
    loaded.clear()


@parametrize_pages("pycon")
def test_python_examples(page):
    examples = doctest.DocTestParser().get_doctest(
        "\n".join(find_code_blocks(page, "pycon")), {}, page.name, str(page), 0
    )
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.attempted > outcome.failed == 0


@parametrize_pages("console")
def test_commands_print_what_is_shown(cli, page):
    for block in find_code_blocks(page, "console"):
        command, _, shown = block.partition("\n")
        command = command.replace("python3 scripts/start.py demo", "lmppl run ../../configs/quickstart.yaml")
        outcome = cli(*shlex.split(command)[2:])
        assert outcome.status == 0
        assert NUMBER.sub("#", outcome.out).split() == NUMBER.sub("#", shown).split()
        actual, expected = (
            [float(n.replace(",", "")) for n in NUMBER.findall(t)] for t in (outcome.out, shown)
        )
        assert actual == pytest.approx(expected, rel=2e-3, abs=2e-3)


@pytest.mark.parametrize("name", RUNNABLE)
def test_shell_examples_run(cli, name):
    commands = "".join(find_code_blocks(ROOT / "docs" / name, "sh")).splitlines()
    assert {cli(*shlex.split(command)[1:]).status for command in commands} == {0}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
                ], f"{page.name}: {anchor}"


def test_the_reference_names_every_key_of_a_result():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    keys = lmppl.evaluate("uniform", ["a"], tokenizer="byte").to_dict()
    assert [key for key in keys if f"`{key}`" not in reference and not key.endswith("_interval")] == []
