"""Copy the backbone with fewer blocks."""

from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    from bertc.bundles.bundle import load_bundle, save_bundle
    from bertc.bundles.derived import prune_layers

    backbone, layers = load_bundle(job.input["backbone"]), job.settings.backbone.keep_layers
    assert layers
    save_bundle(prune_layers(backbone, layers, "backbone.keep_layers"), job.output)
