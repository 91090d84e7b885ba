"""Read one task's files."""

from bertc.workflow.job import run_job
from bertc.workflow.preflight import check_task

with run_job(globals()["snakemake"]) as job:
    check_task(job.settings, job.name)
    job.output.touch()
