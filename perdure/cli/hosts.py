"""`hosts`."""

from typing import Annotated

import typer

from perdure.cli.client import Client, in_path
from perdure.cli.console import clock_time, say, write_json, write_table
from perdure.cli.sessions import AsJson

app = typer.Typer(help="See the homes that run workers, and replace one that is gone.", no_args_is_help=True)


@app.command("list")
def list_hosts(as_json: AsJson = False) -> None:
    """List the hosts, and whether each is here."""
    hosts = Client().call("GET", "/api/hosts")
    rows = [
        [
            each["name"],
            "here" if each["state"] == "here" else f"away since {clock_time(each['seen_at'])}",
            *(str(each[name]) for name in ("users", "sessions", "workspaces")),
        ]
        for each in hosts
    ]
    write_json(hosts) if as_json else write_table([["HOST", "STATE", "USERS", "SESSIONS", "FOLDER"], *rows])


@app.command()
def move(
    name: Annotated[str, typer.Argument(metavar="HOST")],
    to: Annotated[str | None, typer.Option(help="Default: the host with the fewest users.")] = None,
) -> None:
    """Give a lost host's users, sessions and jobs to another. No file is copied."""
    moved = Client().call("POST", f"/api/hosts/{in_path(name)}/move", {"to": to})
    say(f"Moved {moved['sessions']:,} session(s) from {name} to {moved['to']}.")
