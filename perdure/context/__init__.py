"""What the model is shown of a session, and how that is kept within its window."""
