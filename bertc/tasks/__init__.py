"""Fine-tuning tasks. No task imports another task."""
