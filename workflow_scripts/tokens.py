"""Encode the corpus as token shards."""

from bertc.corpus.tokens import write_tokens
from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    write_tokens(job.input["corpus"], job.input["vocab"], job.output, job.cores)
