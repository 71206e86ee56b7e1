"""Shows a turn's text on a stream that cannot take anything back."""

RESTART_NOTE = "\n\n[The reply was interrupted and starts again.]\n\n"


class Preview:
    """A retried model call sends its text again. What has been shown is not shown twice."""

    def __init__(self) -> None:
        self._step = 0
        self._shown = ""
        self._confirmed = 0
        """How much of the shown text the current attempt has produced."""

    def add(self, step: int, offset: int, text: str) -> str:
        """What to show for `text`, found at `offset` in the reply of `step`."""
        if not text or step < self._step or offset > (self._confirmed if step == self._step else 0):
            return ""  # After a gap, the stored answer fills in.
        lead = ""
        if step > self._step:
            lead = "\n\n" if self._shown else ""
            self._step, self._shown = step, ""
        self._confirmed = offset + len(text)
        overlap = self._shown[offset : self._confirmed]
        if not text.startswith(overlap):
            self._shown = self._shown[:offset] + text
            return RESTART_NOTE + self._shown
        self._shown += text[len(overlap) :]
        return lead + text[len(overlap) :]

    def finish(self, step: int, answer: str) -> str:
        """What is left to show of the stored answer."""
        if step == self._step and not answer.startswith(self._shown):
            return RESTART_NOTE + answer
        return self.add(step, 0, answer)
