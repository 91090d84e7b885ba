"""Trained models as self-contained directories."""
