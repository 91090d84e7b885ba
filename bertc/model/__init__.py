"""Neural network modules, and hardware selection."""
