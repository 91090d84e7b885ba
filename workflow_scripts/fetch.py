"""Download the corpus's sources, and list their files."""

from bertc.workflow.job import run_job
from bertc.workflow.preflight import fetch_corpus, write_file_list

with run_job(globals()["snakemake"]) as job:
    fetch_corpus(job.settings)
    write_file_list(job.settings.corpus.sources, job.output)
