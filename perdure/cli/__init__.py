"""The `perdure` command. It is a thin client, and imports anything heavy only where it is used."""
