"""Read every file of the config."""

from bertc.workflow.job import run_job
from bertc.workflow.preflight import check_task, fetch_corpus

with run_job(globals()["snakemake"]) as job:
    for name in job.settings.tasks:
        check_task(job.settings, name)
    fetch_corpus(job.settings)
