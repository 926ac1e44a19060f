"""Training through failures: the Manager, and the wrappers that are built on it."""
