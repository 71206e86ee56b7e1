"""Tools that run and manage shell commands."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from perdure.environments.base import Command, CommandStatus
from perdure.errors import ToolError
from perdure.sandbox import quarantine
from perdure.schemas.records import Intent
from perdure.schemas.text import clip
from perdure.store import watches
from perdure.tools import shell_access
from perdure.tools.context import ToolContext
from perdure.tools.registry import Effect, tool

MAX_SECONDS = 86_400
MAX_KEPT_BYTES = 64 << 20
GLANCE_BYTES = 4000

Seconds = Annotated[int, Field(ge=1, le=MAX_SECONDS, description="Seconds")]


@tool(Effect.IDEMPOTENT, timeout=None, needs=shell_access.of_command)
async def terminal(
    context: ToolContext,
    command: Annotated[str, Field(min_length=1)],
    background: Annotated[bool, Field(description="Return an id at once; its exit wakes you")] = False,
    timeout: Seconds = 600,
    hosts: Annotated[list[str] | None, Field(max_length=20, description="Ask for HTTP(S) to these")] = None,
    network: Annotated[bool, Field(description="Ask for the whole network, if hosts will not do")] = False,
    paths: Annotated[
        list[str] | None, Field(max_length=20, description="Ask to read and write these")
    ] = None,
) -> str:
    """Run a bash command. Each starts afresh in the workspace, with no terminal to type on. It is
    sandboxed: it can write only there and in /tmp, and has no network but the hosts already allowed.
    Git's config is read-only, except to a command that is only git."""
    if not background:
        limits = context.confinement
        guard = quarantine.Guard(limits.boundary) if limits and limits.sandboxed else None
        try:
            output = await report(*await run_to_its_end(context, command, timeout), MAX_KEPT_BYTES)
        finally:  # The next attempt's guard would take what the command has made for the user's own.
            notes = "; ".join(guard.settle()) if guard else ""
        return f"[These would have run outside the sandbox: {notes}.]\n" * bool(notes) + output
    return f"Started in the background with id {(await _start(context, command, background=True)).handle}."


async def run_to_its_end(context: ToolContext, command: str, timeout: int) -> tuple[Command, CommandStatus]:
    running = await _start(context, command, background=False)
    status = await running.wait(timeout, from_start=True)
    if status.state == "running":
        await running.kill(f"it ran past its timeout of {timeout} s; raise timeout or set background")
        status = await running.status()
    return running, status


async def _start(context: ToolContext, command: str, *, background: bool) -> Command:
    if "\0" in command:
        raise ToolError("A command cannot hold a NUL character.")

    async def prepare() -> Intent:
        handle = await context.environment.prepare_command(context.key.label, command, background=background)
        return Intent(kind="process" if background else "command", handle=handle, subject=clip(command, 500))

    running = context.environment.command((await context.intend(prepare)).handle)
    await running.start()
    return running


def _effect_of_action(arguments: Mapping[str, Any]) -> Effect:
    return {"write": Effect.ONCE, "kill": Effect.IDEMPOTENT}.get(arguments["action"], Effect.READ)


@tool(_effect_of_action, timeout=None, needs=shell_access.of_input)
async def process(
    context: ToolContext,
    action: Literal["list", "poll", "log", "wait", "write", "kill"],
    id: str | None = None,
    data: Annotated[str | None, Field(description="For write: text for its standard input")] = None,
    timeout: Seconds = 600,
) -> str:
    """Manage background commands. poll gives the state and latest output, log all output."""
    commands = {command.handle: command for command in await context.environment.background_commands()}
    if action == "list":
        lines = [
            f"{handle} {describe(await command.status())} {(await command.source())[:200]!r}"
            for handle, command in commands.items()
        ]
        return "\n".join(lines) or "There are no background commands."
    if id not in commands:
        raise ToolError(
            f"{action} needs the id of a background command; the ids are: {', '.join(commands) or 'none'}."
        )
    command = commands[id]
    if action == "write":
        if data is None:
            raise ToolError("write needs data.")
        await command.send(data)
        return "Sent."
    if action == "kill":
        await command.kill("you asked for it")
    status = await command.wait(timeout) if action == "wait" else await command.status()
    if status.state != "running":
        await context.store.write(watches.settle, context.key, watches.COMMAND + command.handle)
    return await report(command, status, MAX_KEPT_BYTES if action in ("log", "wait") else GLANCE_BYTES)


async def report(command: Command, status: CommandStatus, limit: int) -> str:
    output = await command.output(limit)
    separator = "\n" if output and not output.endswith("\n") else ""
    return f"{output}{separator}{describe(status)}"


def describe(status: CommandStatus) -> str:
    return {
        "running": "[still running]",
        "exited": f"[exit code {status.exit_code}]",
        "killed": f"[killed: {status.kill_reason}]",
        "lost": "[The command was interrupted and its outcome is unknown. It was not run again: "
        "check what it did before you repeat it.]",
    }[status.state]
