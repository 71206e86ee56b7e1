"""`run`, `attach` and `stop`."""

import base64
import mimetypes
import select
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from perdure.cli.client import Client, Json, session_path
from perdure.cli.console import dollars, one_line, say, write_result
from perdure.errors import PerdureError, UsageError, WaitingError
from perdure.preview import Preview

MAX_PIPED_BYTES = 8 << 20
MAX_IMAGE_BYTES = 8 << 20

SessionName = Annotated[str, typer.Argument(metavar="NAME", help="The session's name.")]
Stream = Annotated[
    bool | None,
    typer.Option(
        "--stream/--no-stream",
        help="Print the model's text as it comes, remarks between steps included. Default: on at a terminal.",
        show_default=False,
    ),
]


def run(
    text: Annotated[list[str] | None, typer.Argument(help="The task. Piped input is added to it.")] = None,
    session: Annotated[
        str | None, typer.Option("--session", "-s", help="Join or begin this session.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the session's name and return.")
    ] = False,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="Switch the session to this model.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Attach an image. May be repeated.")] = None,
    stream: Stream = None,
) -> None:
    """Run one turn and print the answer. A new session works in the current folder."""
    typed = " ".join(text or ())
    message = "\n\n".join(part for part in (typed, _piped_input()) if part.strip())
    if not message:
        raise UsageError('Give a task, as in: perdure run "summarise notes.txt".')
    try:
        workspace = Path.cwd()
    except FileNotFoundError:
        raise UsageError("The current folder no longer exists.") from None
    client, images = Client(), [_data_url(path) for path in image or ()]
    try:
        receipt = client.send(
            message,
            session,
            workspace,
            model=model,
            images=images,
            detach=detach,
            piped_from=len(typed) or None,
        )
        if detach:
            write_result(receipt["session"] + "\n")
            return
        if session is None:
            say(f"Session {receipt['session']}")
        show_turn(client.events(receipt["id"]), stream)
    except KeyboardInterrupt:
        client.stop_what_was_sent()
        say("\nStopped.")
        raise SystemExit(130) from None


def attach(name: SessionName, stream: Stream = None) -> None:
    """Follow a session's open turn to its answer, or print its last answer."""
    client = Client()
    show_turn(client.events(client.call("GET", f"{session_path(name)}/current")["id"]), stream)


def stop(name: SessionName) -> None:
    """Stop a session's open turn, and the command that it is running."""
    client = Client()
    message_id = client.call("GET", f"{session_path(name)}/current")["id"]
    client.call("POST", f"/api/messages/{message_id}/stop")
    *_, finished = client.events(message_id)
    say(finished["text"] if finished["status"] == "stopped" else "There is no open turn.")


def show_turn(events: Iterable[Json], stream: bool | None) -> None:
    """Raises PerdureError if the turn ends without an answer."""
    # Streamed text cannot be taken back, and may prove to be a remark or a failed attempt. A pipe
    # or a file gets exactly the answer unless it asks otherwise.
    live = sys.stdout.isatty() if stream is None else stream
    preview, mid_line, told = Preview(), False, set[str]()

    def write(text: str) -> None:
        nonlocal mid_line
        if text:
            write_result(text)
            mid_line = not text.endswith("\n")

    def end_line() -> None:
        write("\n" * mid_line)

    for event in events:
        match event:
            case {"type": "text"} if live:
                write(preview.add(event["step"], event["offset"], event["text"]))
            case {"type": "tool", "state": state} if state != "done":
                end_line()
                mark = {"started": "→", "resumed": "↻", "failed": "✗"}[state]
                say(f"{mark} {one_line(event['name'], 40)} {one_line(event['detail'])}")
            case {"type": "notice", "waiting_for": "budget"} if not (sys.stdin and sys.stdin.isatty()):
                end_line()
                raise WaitingError(event["text"])
            case {"type": "notice", "text": text} if text not in told:  # A restarted service says it again.
                end_line()
                say(text)
                told.add(text)
            case {"type": "finished"}:
                if answered := event["status"] == "answered":
                    write(preview.finish(event["step"], event["text"]))
                end_line()
                if event["usage"]["cost"]:
                    say(f"The turn cost {dollars(event['usage']['cost'])}.")
                if not answered:
                    raise PerdureError(event["text"])


def _piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], 2)[0]:
        say("Waiting for piped input; add `< /dev/null` if there is none.")
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise UsageError(
            f"The piped input is over {MAX_PIPED_BYTES >> 20} MiB: save it to a file and name that."
        )
    if b"\0" in data:
        raise UsageError("The piped input is binary or UTF-16: save it to a file and name that.")
    return data.decode("utf-8-sig", "backslashreplace")


def _data_url(image: Path) -> str:
    try:
        with image.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {image}: {error.strerror}.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise UsageError(f"{image} is over {MAX_IMAGE_BYTES >> 20} MiB.")
    kind = "image/webp" if image.suffix.lower() == ".webp" else mimetypes.guess_type(image)[0]
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
