"""The rows of the comparison, with Perdure's target for each, and the table that they make."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from fractions import Fraction

from benchmarks.workloads import Figure, Workloads

FAILED = Figure(None, "measurement failed")


@dataclass(frozen=True)
class Target:
    bound: Fraction | int
    """On Perdure's figure divided by the peer's, unless there is a `unit`."""
    at_least: bool = False
    peer: str | None = None
    """Default: the better one."""
    unit: str | None = None

    def __str__(self) -> str:
        suffix = (
            f" {self.unit}" if self.unit else f" of {self.peer}'s" if self.peer else "\N{MULTIPLICATION SIGN}"
        )
        return f"{'≥' if self.at_least else '≤'} {self.bound}{suffix}"


@dataclass(frozen=True)
class Row:
    title: str
    target: Target
    measure: Callable[[Workloads], Awaitable[Figure]]
    needs_service: bool = True


_THIRD_OF_OPENCLAW = Target(Fraction(1, 3), peer="OpenClaw")

# Each group has a new home, and its order matters: the skills come last, and the 500 sessions after memory.
GROUPS = [
    {
        "one-shot-down": Row(
            "One-shot command, service down (ms)",
            Target(1),
            lambda work: work.one_shot_ms(service_up=False),
            needs_service=False,
        ),
        "one-shot-up": Row(
            "One-shot command, service up (ms)",
            Target(Fraction(1, 5)),
            lambda work: work.one_shot_ms(service_up=True),
        ),
        "turn": Row("Warm turn, no tool (ms)", Target(Fraction(1, 4)), Workloads.warm_turn_ms),
        "read": Row("Step, file read (ms)", Target(Fraction(1, 2)), lambda work: work.step_ms("read")),
        "shell": Row("Step, shell command (ms)", Target(1), lambda work: work.step_ms("shell")),
        "token": Row("First token, model to client (ms)", Target(5, unit="ms"), Workloads.first_token_ms),
        "request": Row("First request (bytes)", Target(Fraction(1, 4)), Workloads.first_request_bytes),
        "skills": Row(
            "First request, 73 skills (bytes)",
            Target(Fraction(1, 4)),
            Workloads.first_request_bytes_with_skills,
        ),
    },
    {
        "memory-idle": Row("Memory, idle (MB)", _THIRD_OF_OPENCLAW, Workloads.idle_memory_mb),
        "50": Row(
            "50 sessions, 1 s model (turns/s)", Target(4, at_least=True), Workloads.fifty_sessions_rate
        ),
        "memory-used": Row("Memory, after 100 sessions (MB)", _THIRD_OF_OPENCLAW, Workloads.used_memory_mb),
        "500": Row(
            "500 sessions, 1 s model (turns/s)",
            Target(8, at_least=True),
            lambda work: work.turns_per_second(500),
        ),
    },
    {"restart": Row("Restart to work resumed (s)", _THIRD_OF_OPENCLAW, Workloads.resume_seconds)},
]
ROWS = {key: row for group in GROUPS for key, row in group.items()}


def table(figures: dict[str, dict[str, Figure]]) -> str:
    """From each agent's figures, by the key of their row."""
    heading = ["", *figures, "Perdure ÷ better peer", "Target", "Met"]
    lines = [heading, ["---"] * len(heading)]
    for key in next(iter(figures.values())):
        row, by_agent = ROWS[key], {agent: own[key] for agent, own in figures.items()}
        judged = [_ratio_cell(row.target, by_agent), str(row.target), _verdict(row.target, by_agent)]
        lines.append([row.title, *map(cell, by_agent.values()), *judged])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(figure: Figure) -> str:
    if figure.value is None:
        return figure.note
    number = f"{figure.value:,.0f}" if figure.value >= 100 else f"{figure.value:.1f}"
    return f"{number} ({figure.note})" if figure.note else number


def _ratios(figures: dict[str, Figure]) -> dict[str, float]:
    """Perdure's figure over that of each peer that has one."""
    ours = figures.get("Perdure", FAILED).value
    return {
        name: ours / figure.value if figure.value else math.inf
        for name, figure in figures.items()
        if name != "Perdure" and ours is not None and figure.value is not None
    }


def _ratio_cell(target: Target, figures: dict[str, Figure]) -> str:
    if not (ratios := _ratios(figures)):
        return ""
    better = (min if target.at_least else max)(ratios, key=ratios.get)
    shown = [better, target.peer] if target.peer in ratios and target.peer != better else [better]
    return ", ".join(f"{ratios[name]:.2f} ({name})" for name in shown)


def _verdict(target: Target, figures: dict[str, Figure]) -> str:
    """Empty unless every figure that could decide it is there."""
    ours, ratios = figures.get("Perdure", FAILED), _ratios(figures)
    if ours == FAILED:
        return ""
    if ours.value is None or ours.failed_requests:
        return "no"
    peers = [target.peer] if target.peer else ["Hermes", "OpenClaw"]
    values = [ours.value] if target.unit else [ratios.get(peer) for peer in peers]
    known = [value for value in values if value is not None]
    if any(value < target.bound if target.at_least else value > target.bound for value in known):
        return "no"
    return "yes" if known == values else ""
