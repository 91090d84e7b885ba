"""Measure how a task's development and test texts overlap the corpus and its training files."""

from bertc.workflow.contamination import write_overlap
from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    task, exclude = job.settings.tasks[job.name], job.settings.corpus.exclude
    test_ids = job.run.keys.get_test_ids(job.name)
    corpus, splits = job.input.get("corpus"), job.input.get("splits")
    write_overlap(task, job.name, test_ids, corpus, job.output, exclude, job.cores, splits)
