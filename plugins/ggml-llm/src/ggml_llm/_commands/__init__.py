"""One click command per module."""
