"""Running a command's job and printing its results in the requested format."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from lmppl import api
from lmppl.config.job import Job
from lmppl.errors import GateError, InputError
from lmppl.metrics.result import Result
from lmppl.metrics.signature import format_signature
from lmppl.metrics.tables import to_strict_json
from lmppl.models.registry import expand_model_name
from lmppl.pipeline.evaluation import get_unsupported_settings
from lmppl.pipeline.evaluation_runner import RowSink
from lmppl.pipeline.evaluation_store import EvaluationStore
from lmppl.pipeline.job_runner import JobError, run_job
from lmppl.pipeline.mixtures import MixtureCoordinator
from lmppl.pipeline.planner import plan_evaluations
from lmppl.reporting import export, summary, terminal, text_table
from lmppl.reporting.escaping import escape_control_characters


def choose_output_format(**flags: bool) -> str:
    output_formats = [output_format for output_format, is_set in flags.items() if is_set]
    if len(output_formats) > 1:
        raise InputError(f"Choose one of --{output_formats[0]} and --{output_formats[1]}.")
    return output_formats[0] if output_formats else "table"


def run_and_print(job: Job, output_format: str) -> None:
    per = job.settings.get("per")
    if per and output_format == "markdown":
        raise InputError("--markdown is for the summary. With --per, use --json or --csv.")
    sink = _create_row_sink(job, output_format) if per else None
    progress = sys.stderr.isatty() and not (per and sys.stdout.isatty())  # rows would corrupt the bar
    try:
        results = run_job(job, progress=progress, rows=sink)
    except (JobError, GateError) as error:
        if not per:
            print_results(error.results, output_format)
        raise
    if isinstance(sink, terminal.TokenHeatmapPrinter):
        print()
    elif not per:
        print_results(results, output_format)


def filter_and_print(
    models: list[str], data: Any, output: str, settings: dict[str, Any], as_json: bool
) -> None:
    filter_result = api.filter_corpus(
        models, data, output, dict(settings), sys.stderr.isatty(), may_fork=True
    )
    print(
        json.dumps(to_strict_json(vars(filter_result)), indent=2)
        if as_json
        else "\n".join(map(escape_control_characters, str(filter_result).split("\n")))
    )


def print_plan(job: Job, as_json: bool) -> None:
    evaluations = plan_evaluations(job)
    with closing(MixtureCoordinator(evaluations)) as coordinator:
        evaluations += coordinator.mixtures
    store = job.output and EvaluationStore(job.output, evaluations)
    entries: list[dict[str, Any]] = []
    for evaluation in evaluations:
        settings = {
            name: value for name, value in evaluation.settings if name in evaluation.settings.model_fields_set
        }
        if "window" not in get_unsupported_settings(evaluation.scorer, evaluation.settings):
            settings |= {
                "window": evaluation.protocol.window,
                "stride": evaluation.protocol.window_spec.stride,
            }
        state = store.get_status(evaluation) if store else "new"
        entries.append(
            {"model": evaluation.name, "data": evaluation.corpus.name, "state": state, "settings": settings}
        )
    if as_json:
        print(json.dumps({"plan": entries}, indent=2, default=str))
        return
    for entry in entries:
        signature = format_signature(entry["settings"])
        line = f"{entry['state']:8}  {entry['model']} on {entry['data']}  {signature}"
        print(escape_control_characters(line.rstrip()))


def print_results(results: Sequence[Result], output_format: str) -> None:
    if not results:  # every model has failed
        return
    if output_format == "json":
        print(export.format_results_json(results))
    elif output_format == "csv":
        export.CsvWriter(sys.stdout)(export.flatten_results(results))
    elif output_format == "markdown":
        print(text_table.as_markdown(summary.build_summary_tables(results)))
    else:
        terminal.print_results(results, sys.stdout, _should_use_color())


def _create_row_sink(job: Job, output_format: str) -> RowSink:
    if output_format == "json":
        return partial(export.write_json_lines, out=sys.stdout)
    if output_format == "csv":
        return export.CsvWriter(sys.stdout)
    if (
        job.settings["per"] == "token"
        and _should_use_color()
        and not job.settings.keys() & {"entropy", "top_k"}
    ):
        return terminal.TokenHeatmapPrinter(sys.stdout)
    model_count = sum(len(expand_model_name(entry.source)) for entry in job.models)
    has_reference = any("reference" in job.settings | entry.settings for entry in job.models + job.data)
    return terminal.RowPrinter(sys.stdout, show_labels=model_count * len(job.data) > 1 or has_reference)


def _should_use_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
