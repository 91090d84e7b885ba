"""Pretrain the backbone further, on one task's text."""

from bertc.kinds import import_kind_module
from bertc.workflow.job import run_job
from bertc.workflow.trainings import run_training

with run_job(globals()["snakemake"]) as job:
    from bertc.pretraining.continued import pretrain_on_task

    task = job.settings.tasks[job.name]
    texts = import_kind_module(task.kind, "data").training_texts(task, **job.get_optional_inputs("splits"))
    run_training(
        job,
        pretrain_on_task,
        "output_directory",
        name=job.name,
        texts=texts,
        backbone_directory=job.input["backbone"],
    )
