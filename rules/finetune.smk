rule check_task:
    """Download and read a task's files. It runs first, so that an invalid file fails before training."""
    input:
        examples=get_task_files,
        teacher_examples=get_teacher_files,
        terms=declare_files(SETTINGS.terms),
    output:
        "<results>/check/{task}/{key}/passed",
    log:
        "<results>/logs/check/{task}-{key}.log",
    priority: 3
    retries: 0
    localrule: True
    conda:
        "environment.yaml"
    threads: 1
    resources:
        **LIGHT,
    params:
        settings=lambda wildcards: [
            f"tasks.{name}" for name in (wildcards.task, *SETTINGS.get_teacher_chain(wildcards.task))
        ]
        + ["terms"],
    script:
        "../workflow_scripts/check_task.py"


rule split_task:
    """Write a task's training, development and test examples, without those that overlap."""
    input:
        examples=get_task_files,
    output:
        directory("<results>/splits/{task}/{key}/data"),
    log:
        "<results>/logs/splits/{task}-{key}.log",
    priority: 2
    retries: 0
    localrule: True
    conda:
        "environment.yaml"
    threads: ALL_CORES
    resources:
        **DATA,
    params:
        settings=declare_task_settings(),
    script:
        "../workflow_scripts/splits.py"


rule splits:
    """Write the splits of every task."""
    input:
        [get_splits_directory(task) for task in SETTINGS.tasks],


rule overlap:
    """Find a task's development and test texts in the corpus and its training files, before pretraining."""
    input:
        corpus=lambda wildcards: (
            f"<results>/corpus/{KEY.corpus}/data" if KEY.overlap[wildcards.task].inputs else []
        ),
        examples=get_task_files,
        splits=lambda wildcards: get_splits_directory(wildcards.task),
        checked=lambda wildcards: [] if get_splits_directory(wildcards.task) else get_check_marker(wildcards),
    output:
        directory("<results>/overlap/{task}/{key}/data"),
    log:
        "<results>/logs/overlap/{task}-{key}.log",
    priority: 2
    retries: 0
    conda:
        "environment.yaml"
    threads: ALL_CORES
    resources:
        **DATA,
    params:
        settings=declare_task_settings("corpus.exclude"),
    script:
        "../workflow_scripts/overlap.py"


rule import_teacher:
    """Import a task's teacher, from its directory or from the hub. It runs before any training."""
    input:
        model=lambda wildcards: get_local_model(SETTINGS.tasks[wildcards.task].teacher),
    output:
        directory("<results>/import_teacher/{task}/{key}/model"),
    log:
        "<results>/logs/import_teacher/{task}-{key}.log",
    priority: 2
    retries: 0
    localrule: True
    conda:
        "environment.yaml"
    threads: 1
    resources:
        **LIGHT,
    params:
        settings=declare_task_settings("run"),
    script:
        "../workflow_scripts/import_teacher.py"


# A rule for each task, so that its name is a target and --forcerun reaches its training.
for task, task_config in SETTINGS.tasks.items():

    rule:
        """Fine-tune the backbone for one task. A corrector also trains on misspelt copies of the corpus."""
        name:
            task
        input:
            backbone=get_backbone_directory(task),
            teacher=get_teacher_directory(task),
            tokens=f"<results>/tokens/{KEY.tokens}/data" if task_config.uses_corpus else [],
            splits=get_splits_directory(task),
            examples=lambda wildcards, task=task: get_unsplit_files(task),
            unlabelled=declare_files(get_unlabelled_sources(task_config)),
            strokes=declare_files(SETTINGS.errors) if task_config.uses_corpus else [],
            checked=f"<results>/check/{task}/{KEY.check[task]}/passed",
            seen=get_contamination_directory(task) if "seen" in KEY.task[task].inputs else [],
        output:
            directory(f"<results>/{task}/{KEY.task[task]}/model"),
        log:
            f"<results>/logs/{task}.log",
        conda:
            "environment.yaml"
        threads: ALL_CORES
        resources:
            **TRAINING,
        params:
            settings=[f"tasks.{task}", "seed", "backbone.start_from", "run"]
            + (["corpus.sources", "errors"] if task_config.uses_corpus else []),
        script:
            "../workflow_scripts/finetune.py"


rule calibrate:
    """Give a trained corrector its decoding settings, and choose its threshold on development data."""
    input:
        model=lambda wildcards: f"<results>/{wildcards.task}/{KEY.task[wildcards.task]}/model",
        corpus=f"<results>/corpus/{KEY.corpus}/data",
        tokens=f"<results>/tokens/{KEY.tokens}/data",
        ngrams=lambda wildcards: (
            f"<results>/ngrams/{KEY.ngrams}/data" if "ngrams" in KEY.calibrate[wildcards.task].inputs else []
        ),
        seen=lambda wildcards: get_contamination_directory(wildcards.task),
        splits=lambda wildcards: get_splits_directory(wildcards.task),
        examples=get_task_files,
        strokes=declare_files(SETTINGS.errors),
    output:
        directory("<results>/calibrate/{task}/{key}/model"),
    log:
        "<results>/logs/calibrate/{task}-{key}.log",
    conda:
        "environment.yaml"
    threads: ALL_CORES
    resources:
        **SCORING,
    params:
        settings=declare_task_settings("seed", "corpus.sources", "errors", "run"),
    script:
        "../workflow_scripts/calibrate.py"


rule terms:
    """Build the user's terms into a model."""
    input:
        model=lambda wildcards: get_model_directory(wildcards.task, with_terms=False),
        terms=declare_files(SETTINGS.terms),
    output:
        directory("<results>/terms/{task}/{key}/model"),
    log:
        "<results>/logs/terms/{task}-{key}.log",
    retries: 0
    localrule: True
    conda:
        "environment.yaml"
    threads: 1
    resources:
        **LIGHT,
    params:
        settings=["terms"],
    script:
        "../workflow_scripts/terms.py"
