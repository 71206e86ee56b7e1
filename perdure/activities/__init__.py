"""The doors from a workflow to the world. Ids come in and statuses go out."""
