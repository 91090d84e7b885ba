"""Predicting a masked token."""
