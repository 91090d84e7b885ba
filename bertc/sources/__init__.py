"""Resolving a config's sources to local files."""
