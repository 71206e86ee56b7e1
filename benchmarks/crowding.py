"""Makes a home look as if it had been in use for years, by copying what one real turn has stored."""

import secrets

from sqlalchemy import Connection, insert, select

from perdure.home import Home
from perdure.store import tables, users

_BATCH = 2000
_COPIED = (tables.inbox, tables.turns, tables.messages, tables.effects, tables.usage, tables.audit)


def copy_session(db: Connection, name: str, count: int):
    """Each copy is the owner's, with its turn, messages, ledger, cost and audit log."""
    session = db.execute(select(tables.sessions).where(tables.sessions.c.name == name)).one()._asdict()
    rows = {
        table: db.execute(select(table).where(table.c.session_id == session["id"])).all() for table in _COPIED
    }
    for first in range(0, count, _BATCH):
        ids = {number: secrets.token_hex(8) for number in range(first, min(first + _BATCH, count))}
        copies = [
            session | {"id": new, "root_id": new, "name": f"old-{number}", "updated_at": 1.7e9 + number}
            for number, new in ids.items()
        ]
        db.execute(insert(tables.sessions), copies)
        for table, originals in rows.items():
            db.execute(insert(table), [_copy(table, row, new) for new in ids.values() for row in originals])


def _copy(table, row, session_id: str) -> dict:
    fresh = {"session_id": session_id, "idempotency_key": None}
    fresh |= dict.fromkeys(["id", "message_id", "task_id"], session_id)
    serial = table.autoincrement_column
    return {
        name: fresh.get(name, value) for name, value in row._asdict().items() if table.c[name] is not serial
    }


def add_people(db: Connection, home: Home, count: int):
    """Each with memories of their own."""
    for number in range(count):
        folder = home.path / "memories" / users.add(db, "owner", f"person-{number}", "member").name
        folder.mkdir(parents=True)
        (folder / "USER.md").write_text(f"- Works in office {number}.\n")
        (folder / "MEMORY.md").write_text(f"- Project {number} is deployed on Fridays.\n")
