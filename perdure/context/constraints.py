"""Picks out the sentences in which a user lays down a rule, so that compaction can keep them whole.

The summariser is asked for them too, but a weak model drops or rewords things, and this does not.
"""

import re
from collections.abc import Iterable

_LIST = r"(?:\n[ \t]*(?:[-*•]|\d+[.)、]).*)+"
_SENTENCE = re.compile(rf".+?(?:[:：][ \t\r]*{_LIST}|[.!?](?=\s)|[。！？]|$)", re.MULTILINE)
_STANDING = re.compile(
    r"\b(always|never|from now on|whenever|every time|at all times|under no circumstances|no matter"
    r"|(ask|check with|confirm with|tell)( me)? (first|before)|without (asking|my|permission|approval)"
    r"|constraints?|rules?|remember|for the rest of"
    r"|stop \w+ing|no longer|any ?more|forget (that|what)|ignore (that|what))\b"
    r"|永远|始终|总是|一律|绝不|绝对不|以后|今后|每次|先问|问我|先确认|记住|禁止|严禁|未经|不再|不用再",
    re.IGNORECASE,
)
_DIRECTIVE = re.compile(
    r"\b(do not|don[’']?t|must|mustn[’']?t|should(n[’']?t| not)|only|avoid|make sure|be sure|keep"
    r"|prefer|before"
    r"|important|instead|unless|(answer|reply|respond|write) in)\b"
    r"|不要|不得|不能|不许|不准|必须|务必|只能|只用|别|之前|请用",
    re.IGNORECASE,
)
_LONGEST = 1000
_SCANNED = 20_000
"""Of each end of a message. The middle of a longer one is a pasted document."""


def constraints_in(text: str) -> list[str]:
    text = text if len(text) <= 2 * _SCANNED else f"{text[:_SCANNED]}\n{text[-_SCANNED:]}"
    sentences = (match[0].strip() for match in _SENTENCE.finditer(text))
    return [s for s in sentences if len(s) <= _LONGEST and (_STANDING.search(s) or _DIRECTIVE.search(s))]


def within(sentences: Iterable[str], max_bytes: int) -> tuple[str, ...]:
    """In their order. If not all fit, plain rules go first, and of each kind the oldest and newest."""
    unique = list(reversed(dict.fromkeys(reversed(list(sentences)))))  # A repeat counts as the newer.
    ranked: list[str] = []
    for standing in (True, False):
        kind = [sentence for sentence in unique if bool(_STANDING.search(sentence)) == standing]
        ranked += [kind[i] for i in sorted(range(len(kind)), key=lambda i: min(i, len(kind) - 1 - i))]
    kept = set()
    for sentence in ranked:
        if (size := len(sentence.encode()) + 1) <= max_bytes:
            kept.add(sentence)
            max_bytes -= size
    return tuple(sentence for sentence in unique if sentence in kept)
