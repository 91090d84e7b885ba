"""Write a task's training, development and test splits."""

from dataclasses import replace

from bertc.kinds import import_kind_module
from bertc.tasks.split_files import write_splits
from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    task, test_ids = job.settings.tasks[job.name], job.run.keys.get_test_ids(job.name)
    splits = import_kind_module(task.kind, "data").read_data(task)
    # The job's key does not include test names.
    tests = {test_ids[name]: examples for name, examples in splits.tests.items()}
    write_splits(replace(splits, tests=tests), job.output)
