"""Tokenization and windowing, with offsets into the source text."""
