"""The rtaffinity service."""
