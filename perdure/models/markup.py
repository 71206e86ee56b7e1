"""Keeps a model's thinking and half-made tool calls out of the text that people see."""

import re

_THINKING = {"<think>": "</think>", "<thinking>": "</thinking>", "<thought>": "</thought>"}
_NEVER_CLOSED = "\0\0\0"
_CALLS = {
    "<tool_call>": "</tool_call>",
    "<function_calls>": "</function_calls>",
    "<function=": "</function>",
    "<minimax:tool_call>": "</minimax:tool_call>",
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",
    "<｜DSML｜": _NEVER_CLOSED,
    "[TOOL_CALLS]": _NEVER_CLOSED,
}
_CLOSERS = _THINKING | _CALLS
_STRAY_CLOSE = "</think>"
_MARKS = [*_CLOSERS, _STRAY_CLOSE]
_TOKEN = re.compile("|".join([*map(re.escape, _MARKS), "`+", "\n"]))
_BEGINNINGS = {mark[:length] for mark in _MARKS for length in range(1, len(mark))}
_UNDECIDED_END = re.compile(f"(?:{'|'.join(map(re.escape, _BEGINNINGS))}|`+)\\Z")
_LONGEST = 32


class MarkupFilter:
    """Takes text in any pieces. Tags inside backticks are somebody's subject, and are left alone."""

    def __init__(self, *, unopened_thinking: bool = False) -> None:
        self.visible = ""
        """Only grows, except that a stray </think> reveals all of it to have been thinking."""
        self.thinking = ""
        self.saw_stray_close = False
        self.saw_call = False
        self._pending = ""
        self._closer = _STRAY_CLOSE if unopened_thinking else None
        self._if_unclosed: str | None = "" if unopened_thinking else None
        """Where it is in doubt that anything was opened: the text to put back if nothing closes it."""
        self._code_mark = ""

    def feed(self, text: str) -> None:
        self._pending += text
        while self._pending and (self._skip_hidden() if self._closer else self._pass_visible(final=False)):
            pass

    def finish(self, *, cut_off: bool = False) -> None:
        while True:
            while self._pending and (self._skip_hidden() if self._closer else self._pass_visible(final=True)):
                pass
            if self._if_unclosed is None or cut_off:
                return self._hide(self._pending)
            self._show(self._if_unclosed)
            self._closer = self._if_unclosed = None

    def _skip_hidden(self) -> bool:
        assert self._closer is not None
        hidden, closed, rest = self._pending.partition(self._closer)
        if closed:
            self._hide(hidden)
            self._pending, self._closer, self._if_unclosed = rest, None, None
        elif self._if_unclosed is None:
            self._hide(hidden[:-_LONGEST])
            self._pending = hidden[-_LONGEST:]
        return bool(closed)

    def _pass_visible(self, *, final: bool) -> bool:
        text, position = self._pending, 0
        undecided = None if final else _UNDECIDED_END.search(text, max(0, len(text) - _LONGEST))
        end = undecided.start() if undecided else len(text)
        for token in _TOKEN.finditer(text, 0, end):
            mark = token[0]
            if mark[0] == "`":
                self._code_mark = "" if mark == self._code_mark else self._code_mark or mark
            elif mark == "\n":
                self._code_mark = self._code_mark if len(self._code_mark) >= 3 else ""
            elif not self._code_mark:
                self._show(text[position : token.start()])
                self._pending = text[token.end() :]
                if mark == _STRAY_CLOSE:
                    self.thinking, self.visible, self.saw_stray_close = self.thinking + self.visible, "", True
                else:
                    self._closer = _CLOSERS[mark]
                    # After a word and a space, a tag that is never closed is only being talked about.
                    self._if_unclosed = mark if re.search(r"\w \Z", self.visible[-2:]) else None
                return True
        self._show(text[:end])
        self._pending = text[end:]
        return False

    def _show(self, text: str) -> None:
        self.visible += text if self.visible else text.lstrip("\r\n")

    def _hide(self, text: str) -> None:
        if self._closer in _THINKING.values():
            self.thinking += text
        elif self._closer:
            self.saw_call = True
