"""Train the backbone from random weights."""

from bertc.workflow.job import run_job
from bertc.workflow.trainings import run_training

with run_job(globals()["snakemake"]) as job:
    from bertc.pretraining.pretrain import pretrain

    inputs = {f"{name}_directory": job.input[name] for name in ("vocab", "tokens")}
    run_training(job, pretrain, "output_directory", **inputs)
