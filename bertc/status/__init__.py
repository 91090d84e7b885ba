"""The progress and results of runs: `bertc status` and the report."""
