"""Denoising pretraining: a backbone learns to reconstruct text from a corrupted copy."""
