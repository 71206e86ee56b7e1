"""The ids and signatures that one server hands out."""

import itertools
import secrets


class Issuer:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._subjects: dict[str | None, str] = {}

    def number(self) -> int:
        return next(self._numbers)

    def sign(self, subject: str) -> str:
        signature = secrets.token_hex(16)
        self._subjects[signature] = subject
        return signature

    def subject_of(self, signature: str | None) -> str | None:
        """None if this server did not issue the signature."""
        return self._subjects.get(signature)
