"""Proofreading of files in their original formats. This package does not import torch."""
