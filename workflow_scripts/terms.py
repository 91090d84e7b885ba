"""Build the user's terms into a model."""

from bertc.workflow.job import run_job
from bertc.workflow.preflight import read_all_terms

with run_job(globals()["snakemake"]) as job:
    from bertc.bundles.bundle import copy_bundle

    copy_bundle(job.input["model"], job.output, terms=read_all_terms(job.settings.terms))
