"""The task-independent training loop."""
