"""What all commands share: their settings, the way to a runtime, and how errors become exit statuses."""

import asyncio
import inspect
import os
import sys
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import typer

from perdure.api.agent import Agent
from perdure.api.runtime import Runtime, node_of
from perdure.cli import log_format, output
from perdure.core.errors import PerdureError, Refused, StopTimeout

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, int | None]])

FAILED, BAD_USAGE, REFUSED, WAITS, NOT_YET, INTERRUPTED = 1, 2, 3, 4, 5, 130

Id = Annotated[str, typer.Argument(metavar="ID", help="The task's id, or its beginning.", show_default=False)]

program = typer.Typer(
    help="Runs LLM agent tasks that outlive their process. To see one survive kill -9: perdure demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


@dataclass
class Options:
    """These may stand before the command's name as well as after it."""

    db: str | None = None
    json: bool = False
    app: str | None = None
    model: str | None = None
    engine: str | None = None
    mcp: str | None = None
    heartbeat: str | None = None
    lease: str | None = None
    retention: str | None = None
    archive: str | None = None
    log_level: str | None = None
    log_json: bool = False

    def runtime(self, agents: Iterable[Agent] = (), *, worker: bool = False, **more: Any) -> Runtime:
        more |= {"heartbeat": self.heartbeat or 10, "lease": self.lease or 30}
        runtime = Runtime(agents, db=self.db, worker=worker, retention=self.retention, archive=self.archive, **more)
        node_of(runtime).pins_settings = self.app is None
        return runtime


_HELP = {
    "db": "A SQLite file or a postgresql:// URL. [PERDURE_DB, or .perdure/perdure.db]",
    "json": "Print JSON.",
    "app": "A Python file or module whose top-level Agents are used. [PERDURE_APP, or the built-in agent]",
    "model": "PROVIDER:NAME, for the built-in agent or a fork. [PERDURE_MODEL]",
    "engine": "claude-code or codex, for the built-in agent. [PERDURE_ENGINE]",
    "mcp": "An mcpServers JSON file, whose tools the built-in agent gets. [PERDURE_MCP]",
    "heartbeat": "Seconds between a worker's heartbeats. [PERDURE_HEARTBEAT, or 10]",
    "lease": "Seconds of silence after which a worker is taken for dead. [PERDURE_LEASE, or 30]",
    "retention": "How long a task is kept after its end, such as 30d. [PERDURE_RETENTION, or for ever]",
    "archive": "A folder that each task is exported to before it is deleted. [PERDURE_ARCHIVE]",
    "log_level": "debug, info, warning or error. [PERDURE_LOG_LEVEL]",
    "log_json": "Log one JSON object a line.",
}
_given: dict[str, Any] = {}


def command(
    name: str | None = None, *, shows: str = "db json", group: typer.Typer = program, log_level: str = "warning"
) -> Callable[[F], F]:
    """Register an async function whose first parameter takes the Options. Its help lists those in `shows`."""

    def register(function: F) -> F:
        def invoke(**values: Any) -> None:
            _remember(**{name: values.pop(name) for name in _HELP})
            variables = {
                name: os.environ.get(f"PERDURE_{name.upper()}", "").strip() for name in _HELP if "json" not in name
            }
            options = Options(**{name: value for name, value in variables.items() if value} | _given)  # type: ignore[arg-type]
            raise typer.Exit(_run(function, options, values, log_level))

        own = list(inspect.signature(function).parameters.values())[1:]
        _give_parameters(invoke, own, shows)
        group.command(name or function.__name__, help=inspect.getdoc(function))(invoke)
        return function

    return register


def given(name: str) -> str | None:
    """A setting, only if it was typed on this command line."""
    return _given.get(name)


def text_from(argument: str) -> str:
    """The argument or, for "-", standard input."""
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace") if argument == "-" else argument


def _run(function: Callable[..., Any], options: Options, values: dict[str, Any], log_level: str) -> int:
    try:
        log_format.set_up(options.log_level or log_level, as_json=options.log_json)
        status: int | None = asyncio.run(function(options, **values))
        sys.stdout.flush()
        return status or 0
    except PerdureError as error:
        output.note(str(error))
        return NOT_YET if isinstance(error, StopTimeout) else REFUSED if isinstance(error, Refused) else BAD_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `perdure events ID | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _remember(**values: Any) -> None:
    _given.update({name: value for name, value in values.items() if value})


def _give_parameters(function: Any, own: list[inspect.Parameter], shows: str) -> None:
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(Options, name),
            annotation=Annotated[
                Options.__annotations__[name],
                typer.Option("--" + name.replace("_", "-"), help=text, hidden=name not in shows.split()),
            ],
        )
        for name, text in _HELP.items()
    ]
    function.__signature__ = inspect.Signature([*own, *shared])
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"perdure {version('perdure')}")
        raise typer.Exit


def _before_any(version: bool, **values: Any) -> None:
    _remember(**values)


_VERSION = Annotated[bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)]
_give_parameters(
    _before_any,
    [inspect.Parameter("version", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_VERSION)],
    "db app",
)
program.callback()(_before_any)
