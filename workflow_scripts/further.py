"""Pretrain the backbone further, on the corpus."""

from bertc.workflow.job import run_job
from bertc.workflow.trainings import run_training

with run_job(globals()["snakemake"]) as job:
    from bertc.pretraining.continued import pretrain_on_corpus

    inputs = {f"{name}_directory": job.input[name] for name in ("backbone", "vocab", "tokens")}
    run_training(job, pretrain_on_corpus, "output_directory", **inputs)
