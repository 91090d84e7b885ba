"""Take the vocabulary of the backbone that the run starts from."""

from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    from bertc.pretraining.continued import write_backbone_vocab

    write_backbone_vocab(job.input["backbone"], job.output, job.input.get("corpus"))
