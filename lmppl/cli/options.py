"""Command-line options generated from the settings, so that each setting is defined once."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import SETTINGS_GROUPS, SettingsGroup, format_flag, get_setting_names
from lmppl.errors import InputError

Function = Callable[..., None]


class _HelpOptionMixin:
    """Hides the type that Typer prints next to `--help`."""

    def get_help_option(self, context: Any) -> Any:
        if option := super().get_help_option(context):  # type: ignore[misc]
            option.metavar = " "
        return option


class Command(_HelpOptionMixin, TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Reject a repeated single-value option, of which the parser would silently keep the last value."""
        _, _, parsed_options = self.make_parser(context).parse_args(list(arguments))
        for option, count in Counter(parsed_options).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                hint = " To build a context from several fields, use --context-template."
                raise InputError(
                    f"{option.opts[0]} is given {count} times, but takes one value. Keep one."
                    + hint * (option.name == "context_column")
                )
        return super().parse_args(context, arguments)


class CommandGroup(_HelpOptionMixin, TyperGroup):
    pass


def create_argument(name: str) -> Any:
    """Create a hidden argument. The command's help describes it, without the Python type that Typer lists."""
    return typer.Argument(metavar=name, hidden=True)


def create_flag_option(name: str, help_text: str | None, **options: Any) -> Any:
    return typer.Option(name, help=help_text, metavar=" ", **options)


def add_setting_options(
    should_include: Callable[[str], bool] = lambda name: True,
    groups: Sequence[type[SettingsGroup]] = SETTINGS_GROUPS,
) -> Callable[[Function], Function]:
    """Add an option per setting to a command, which receives the explicitly passed ones as `settings`."""

    def decorate(command: Function) -> Function:
        options = [
            _create_option(name, field, group.__doc__)
            for group in groups
            for name, field in group.model_fields.items()
            if should_include(name)
        ]

        @wraps(command)
        def wrapper(**values: Any) -> None:
            option_values = {option.name: values.pop(option.name) for option in options}
            settings = {
                name: value
                for name, value in option_values.items()
                if value is not None and value is not False and value != []
            }
            for name in settings.keys() & {"train", "mix"}:
                settings[name] = combine_paths(settings[name])
            # Expand escapes, because a literal newline or tab is awkward to pass in a shell.
            for name in settings.keys() & {"join", "separator", "context_template"}:
                settings[name] = settings[name].replace("\\n", "\n").replace("\\t", "\t")
            command(**values, settings=settings)

        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "settings"
        ]
        wrapper.__signature__ = inspect.Signature([*parameters, *options])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {
            parameter.name: parameter.annotation for parameter in [*parameters, *options]
        }
        return wrapper

    return decorate


def combine_paths(names: list[str]) -> Sequence[str]:
    """Combine `names` into the source of a single corpus."""
    from lmppl.data.corpus import PathList

    return names[0] if len(names) == 1 else PathList(names)


def _create_option(name: str, field: Any, panel: str | None) -> inspect.Parameter:
    """Create a string option or a boolean flag. `SettingsGroup.parse` validates the values."""
    help_text, default_text = field.description.partition(" Default: ")[::2]
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            help_text += f" One of: {', '.join(get_args(annotation))}."
    if field.annotation is bool:
        option_type, option = bool, create_flag_option(format_flag(name), help_text, rich_help_panel=panel)
    else:
        default_text = default_text or (f"{field.default}." if field.default not in (None, (), "") else "")
        help_text += f" Default: {default_text}" if default_text else ""
        option_type = list[str] | None if name in get_setting_names(SettingFlag.REPEATABLE) else str | None  # type: ignore[assignment]
        metavar = field.title or "NAME"
        option = typer.Option(
            format_flag(name), help=help_text, metavar=metavar, show_default=False, rich_help_panel=panel
        )
    default = False if option_type is bool else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[option_type, option]
    )
