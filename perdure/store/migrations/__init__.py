"""Alembic migrations. A file in `versions` is named `NNNN_what.py`, and NNNN is its revision."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from perdure.errors import SettingsError

_FOLDER = Path(__file__).parent


def upgrade(db: Connection) -> None:
    known = sorted(file.name[:4] for file in _FOLDER.glob("versions/[0-9]*.py"))
    versioned = inspect(db).has_table("alembic_version")
    current = db.scalar(text("SELECT version_num FROM alembic_version")) if versioned else None
    if current == known[-1]:
        return  # The usual case, which should not pay for importing Alembic.
    if current is not None and current not in known:
        raise SettingsError(
            f"The database has schema version {current}, from a newer Perdure or another program."
        )

    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    command.upgrade(config, "head")
