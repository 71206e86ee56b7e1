"""Content and authority, on SQLite or Postgres.

Each module holds plain functions of a connection. `Store.read` and `Store.write` run them.
"""
