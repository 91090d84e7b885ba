"""Save backbone.start_from as a bertc bundle."""

from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    from bertc.bundles.bundle import load_bundle, save_bundle
    from bertc.bundles.derived import convert_to_backbone

    model = job.resolve_model_input(str(job.settings.backbone.start_from))
    save_bundle(convert_to_backbone(load_bundle(model, trainable=True)), job.output)
