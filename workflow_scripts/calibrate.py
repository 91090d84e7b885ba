"""Choose a trained corrector's threshold."""

from bertc.bundles.int8_graphs import add_int8_graphs
from bertc.bundles.int8_selection import prefers_int8
from bertc.files import link_tree, remove_path
from bertc.kinds import import_kind_module
from bertc.workflow.contamination import read_contaminated_texts
from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    calibrate = import_kind_module(job.settings.tasks[job.name].kind, "calibrate").calibrate
    model, corpus, tokens = job.input["model"], job.input["corpus"], job.input["tokens"]
    contaminated_texts = read_contaminated_texts(job.input["seen"])
    staging_directory = job.output.with_name("uncalibrated")
    remove_path(staging_directory)
    link_tree(model, staging_directory)
    if prefers_int8(job.settings.run):  # Thresholds and scores must come from the graphs that users run.
        add_int8_graphs(staging_directory)
    calibrate(
        job.settings,
        job.name,
        staging_directory,
        corpus,
        tokens,
        job.output,
        contaminated_texts,
        **job.get_optional_inputs("splits", "ngrams"),
    )
    remove_path(staging_directory)
