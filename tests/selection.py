"""A pytest plugin that selects tests by platform, and can turn an unexpected skip into a failure."""

import pytest

# The start of each skip message that `--fail-on-skip` allows, and the reason to allow it.
ALLOWED_SKIPS = {
    "KenLM's lmplz is not on the PATH": "no package index has KenLM's programs, and they need Boost to compile",
    "build_binary is not on the PATH": "the same; tests/models/ngram/binaries has files that it wrote",
    "llama.cpp is not installed": "its build and its vocabulary files must be of the same version",
    "LMPPL_LLAMA_CPP_MODELS is not set": "only llama.cpp's repository has those files",
    "oneDNN is used only on x86": "it depends on the CPU",
}


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip", action="store_true", help="fail on any skip that is not in ALLOWED_SKIPS"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "select_if(condition): deselect the test unless the condition is true")


def pytest_collection_modifyitems(config, items):
    deselected = {item for item in items if not all(mark.args[0] for mark in item.iter_markers("select_if"))}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return reject_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return reject_skip(collector.config, (yield))


def reject_skip(config, report):
    if config.getoption("--fail-on-skip") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(tuple(ALLOWED_SKIPS)):
            report.outcome, report.longrepr = "failed", f"Unexpected skip: {reason}"
    return report
