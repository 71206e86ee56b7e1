"""The command tree, and the one place where an error becomes a sentence and an exit code."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from perdure import __version__
from perdure.cli import (
    approvals,
    cron,
    database,
    demo,
    doctor,
    events,
    hosts,
    memory,
    models,
    pairing,
    proposals,
    service,
    sessions,
    skills,
    turns,
    units,
    users,
)
from perdure.cli.console import say
from perdure.errors import PerdureError


def _plain(help_option: TyperOption | None) -> TyperOption | None:
    """Typer imports pydantic to check this option's default of None, which nearly doubles `status`'s time."""
    if help_option:
        help_option.default = False
    return help_option


class _Command(TyperCommand):
    def get_help_option(self, ctx: Any) -> TyperOption | None:
        return _plain(super().get_help_option(ctx))


class _Root(TyperGroup):
    def get_help_option(self, ctx: Any) -> TyperOption | None:
        return _plain(super().get_help_option(ctx))


app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command in (
    *(turns.run, turns.attach, turns.stop, events.event, models.model, models.usage, demo.demo),
    *(approvals.audit, doctor.doctor, memory.knowledge),
    *(service.status, service.ui, service.serve, service.worker, service.gateway, service.down),
):
    app.command(cls=_Command)(command)
app.add_typer(sessions.app, name="sessions")
app.add_typer(memory.app, name="memory")
app.add_typer(proposals.app, name="proposals")
app.add_typer(cron.app, name="cron")
app.add_typer(skills.app, name="skills")
app.add_typer(units.app, name="service")
app.add_typer(database.app, name="database")
app.add_typer(approvals.app, name="approvals")
app.add_typer(users.app, name="users")
app.add_typer(pairing.app, name="pairing")
app.add_typer(hosts.app, name="hosts")
app.add_typer(users.credentials, name="credentials")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"perdure {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Perdure: an AI agent that finishes what it starts."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="perdure")
    except PerdureError as error:
        say(str(error))
        sys.exit(error.exit_code)
