"""The subcommands. Each imports its dependencies when it runs, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lmppl.cli.options import (
    Command,
    CommandGroup,
    add_setting_options,
    combine_paths,
    create_argument,
    create_flag_option,
)
from lmppl.config.filter_settings import FILTER_SETTINGS_GROUPS, UNSUPPORTED_FILTER_SETTINGS
from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import ComputeSettings, OutputSettings, get_setting_names
from lmppl.errors import InputError
from lmppl.version import __version__

app = typer.Typer(
    cls=CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Store results here, and resume.")
]
JsonOption = Annotated[bool, create_flag_option("--json", "Print JSON; with --per, JSON Lines.")]
CsvOption = Annotated[bool, create_flag_option("--csv", "Print CSV.")]
MarkdownOption = Annotated[bool, create_flag_option("--markdown", "Print the summary as Markdown.")]
FailIfWorseOption = Annotated[
    bool, create_flag_option("--fail-if-worse", OutputSettings.model_fields["fail_if_worse"].description)
]
OverwriteOption = Annotated[
    bool, create_flag_option("--overwrite", "Replace an existing file that lmppl did not write.")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lmppl {__version__}")
        raise typer.Exit


@app.callback()
def lmppl(
    version: Annotated[
        bool,
        create_flag_option("--version", "Print the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Evaluate the perplexity of language models.

    \b
    lmppl score --text "The cat sat." -m openai-community/gpt2
    lmppl score test.txt -m openai-community/gpt2 -m ngram:3 --train train.txt
    """


@app.command(cls=Command)
@add_setting_options()
def score(
    data: Annotated[
        list[str] | None,
        create_argument("DATA"),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="A Hub id, directory, server URL, uniform, ngram:N, an ARPA or KenLM file, or lda:K. Repeatable.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option("--text", metavar="TEXT", help="Score this text. Repeatable.")
    ] = None,
    output: OutputOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
    markdown: MarkdownOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Score text with one or more models.

    Each DATA is a corpus: a file, directory, quoted glob or Hub dataset, or - for stdin.

    \b
    A file, as one document:
      lmppl score wiki.test.raw -m openai-community/gpt2
    Each record, with its id:
      lmppl score data.jsonl -m ./checkpoint --per document --keep id --json
    The surprisal of each token, in bits:
      lmppl score --text "The cat sat." -m gpt2 --per token --base 2
    A Hub dataset, with another tool's protocol:
      lmppl score EleutherAI/lambada_openai -m gpt2 --protocol lambada
    Multiple-choice accuracy:
      lmppl score pairs.jsonl -m gpt2 --choices sentence_good --choices sentence_bad
    With baselines:
      lmppl score test.txt -m gpt2 -m ngram:3 -m uniform --train train.txt
    """
    if not model:
        raise InputError("Name a model with -m, such as -m openai-community/gpt2.")
    if not data and not text:
        raise InputError("There is no text to score. Name a file, - for stdin, or use --text.")
    from lmppl.cli.output import choose_output_format, run_and_print
    from lmppl.config.job import Job, JobEntry
    from lmppl.data.corpus import TextList

    corpora = [JobEntry(name) for name in data or []] + ([JobEntry(TextList(text), "text")] if text else [])
    job = Job([JobEntry(name) for name in model], corpora, settings, output)
    run_and_print(job, choose_output_format(json=json, csv=csv, markdown=markdown))


@app.command("filter", cls=Command)
@add_setting_options(lambda name: name not in UNSUPPORTED_FILTER_SETTINGS, FILTER_SETTINGS_GROUPS)
def filter_records(
    data: Annotated[list[str], create_argument("DATA")],
    model: Annotated[
        list[str],
        typer.Option(
            "--model", "-m", metavar="MODEL", help="As for score. With two, rank by their difference."
        ),
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="A directory, or a URL such as s3://.")
    ],
    json: Annotated[bool, create_flag_option("--json", "Print the summary as JSON.")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Copy records with their scores added, optionally filtered by perplexity.

    Each input file is written to DIR with the same name and format. Rerun to resume, or to select
    differently from the stored scores. A run replaces the output of the previous one.

    \b
    lmppl filter crawl/ -m 5gram.arpa -o clean --max-perplexity 500 --workers 8
    lmppl filter crawl/ -m medical.arpa -m general.arpa -o medical --lowest 0.1
    lmppl filter crawl/ -m 5gram.arpa -o middle --quantiles 0.1,0.9 --group-by source
    """
    from lmppl.cli.output import filter_and_print

    filter_and_print(model, combine_paths(data), output, settings, json)


def _reject_model_option(models: list[str] | None) -> None:
    if models:
        raise InputError(
            "`lmppl run` has no -m. Override the job's models with 'models=[A, B]', "
            "or use `lmppl score DATA -m MODEL`."
        )


@app.command(cls=Command)
def run(
    job: Annotated[Path, create_argument("JOB.yaml")],
    overrides: Annotated[list[str] | None, create_argument("KEY=VALUE")] = None,
    output: OutputOption = None,
    dry_run: Annotated[bool, create_flag_option("--dry-run", "Validate the job and print its plan.")] = False,
    trust_remote_code: Annotated[
        bool,
        create_flag_option(
            "--trust-remote-code",
            ComputeSettings.model_fields["trust_remote_code"].description,
        ),
    ] = False,
    fail_if_worse: FailIfWorseOption = False,
    json: JsonOption = False,
    csv: CsvOption = False,
    markdown: MarkdownOption = False,
    model: Annotated[
        list[str] | None, typer.Option("--model", "-m", hidden=True, callback=_reject_model_option)
    ] = None,
) -> None:
    """Run a job file: models x corpora x settings. Rerun to resume.

    Each KEY=VALUE overrides a key of the file.

    \b
    lmppl run job.yaml
    lmppl run job.yaml window=512 'stride=[128, 256]' --dry-run
    torchrun --nproc-per-node 8 -m lmppl run job.yaml
    """
    from lmppl.cli.output import choose_output_format, print_plan, run_and_print
    from lmppl.config.job_file import parse_overrides, read_job

    flags = {"output": output, "trust_remote_code": trust_remote_code, "fail_if_worse": fail_if_worse}
    parsed_job = read_job(
        job, parse_overrides(overrides or []) | {name: value for name, value in flags.items() if value}
    )
    if dry_run:
        print_plan(parsed_job, json)
    else:
        run_and_print(parsed_job, choose_output_format(json=json, csv=csv, markdown=markdown))


@app.command(cls=Command)
def report(
    output_directories: Annotated[list[Path], create_argument("OUTPUT_DIR")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .html page, or an .md or .csv summary."),
    ] = None,
    overwrite: OverwriteOption = False,
    fail_if_worse: FailIfWorseOption = False,
    json: JsonOption = False,
    csv: CsvOption = False,
    markdown: MarkdownOption = False,
) -> None:
    """Create tables and charts from output directories.

    Without -o, it prints the summary.

    \b
    lmppl report results/demo -o report.html
    lmppl report results/monday results/friday --markdown
    lmppl report results/released results/candidate --fail-if-worse
    """
    from lmppl.cli.output import choose_output_format, print_results
    from lmppl.reporting.report_file import check_stored_regressions, load_stored_results, write_report
    from lmppl.utils.output_paths import to_local_path

    output_format = choose_output_format(json=json, csv=csv, markdown=markdown, output=bool(output))
    if output:
        write_report(output_directories, to_local_path(output), overwrite)
    else:
        print_results([stored.result for stored in load_stored_results(output_directories)], output_format)
    if fail_if_worse:
        check_stored_regressions(output_directories)


@app.command(cls=Command)
@add_setting_options(lambda name: name in get_setting_names(SettingFlag.TRAIN_OPTION))
def train(
    model: Annotated[str, create_argument("MODEL")],
    data: Annotated[list[str], create_argument("DATA")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Output file; .arpa writes ARPA.")
    ],
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Fit an n-gram or topic model, and save it.

    MODEL is ngram:N or lda:K, and DATA its training text. Several files are concatenated.

    \b
    lmppl train ngram:5 train.txt -o 5gram.arpa.gz
    lmppl train ngram:3 train.txt --tokenizer openai-community/gpt2 -o 3gram.lmppl
    lmppl train lda:50 articles.txt --stop-words english -o topics.lmppl
    """
    from lmppl import api

    api.train(model, combine_paths(data), output, overwrite=overwrite, **settings)


@app.command(
    "lm-eval",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def run_lm_eval(context: typer.Context) -> None:
    """Run lm-eval's command line, with lmppl as its default model."""
    from lmppl.integrations.lm_eval.command import run_command

    run_command(context.args)
