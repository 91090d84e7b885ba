"""Save a task's teacher as a bertc bundle."""

from bertc.settings.task import TextStudent, get_teacher
from bertc.workflow.job import run_job

with run_job(globals()["snakemake"]) as job:
    from bertc.bundles.bundle import save_bundle
    from bertc.bundles.int8_graphs import add_int8_graphs
    from bertc.bundles.int8_selection import prefers_int8
    from bertc.tasks.distillation import load_teacher

    task = job.settings.tasks[job.name]
    teacher = load_teacher(task, job.name, job.resolve_model_input(str(get_teacher(task))))
    assert teacher
    save_bundle(teacher, job.output)
    if isinstance(task, TextStudent) and prefers_int8(job.settings.run):
        add_int8_graphs(job.output)
