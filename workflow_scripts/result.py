"""Copy scores to their fixed path."""

from bertc.workflow.job import run_job
from bertc.workflow.scores import publish_scores
from bertc.workflow.selection import record_current_key

with run_job(globals()["snakemake"]) as job:
    output_paths = publish_scores(job.run, job.settings, job.key, job.input["score"], job.output)
    record_current_key(job.run, job.key, output_paths)
