"""Support for the Snakefile and its scripts: keys, runs, jobs and training directories."""
