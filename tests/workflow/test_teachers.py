import json

import pytest
from workflow_samples import get_stage_output, load_smoke_settings

from bertc.bundles.bundle import load_bundle
from bertc.bundles.provenance import build_teacher_credits
from bertc.errors import UserError
from bertc.tasks.teacher_overlap import check_teacher_overlap
from bertc.workflow.direct import run_stages
from bertc.workflow.run import WorkflowRun

STUDENT = {"tasks": {"small": {"kind": "tagger", "teacher": "tagger"}}}


@pytest.fixture
def compute_keys(tmp_path):
    def compute_keys_by_title(*layers):
        return {
            key.title: str(key)
            for key in WorkflowRun.from_settings(load_smoke_settings(*layers), tmp_path / "results").keys.all
        }

    return compute_keys_by_title


def find_changed_stages(before, after):
    return {name for name in before if " " not in name and before[name] != after[name]}


def test_student_inherits_teacher_data_and_changes_no_other_key(compute_keys):
    settings = load_smoke_settings(STUDENT)
    student, teacher = settings.tasks["small"], settings.tasks["tagger"]
    assert (student.train, student.dev) == (teacher.train, teacher.dev)
    assert student.tests == {"small_pd1998": teacher.tests["pd1998"]}
    assert student.unlabelled == settings.corpus.sources
    assert not find_changed_stages(compute_keys(), compute_keys(STUDENT))
    adapt = {"backbone": {"start_from": "a/b"}}
    assert not find_changed_stages(
        compute_keys(adapt),
        compute_keys(adapt, {"tasks": {"small": {"kind": "corrector", "teacher": "corrector"}}}),
    )


def test_student_key_changes_only_with_the_teacher_weights(compute_keys, tmp_path):
    assert find_changed_stages(
        compute_keys(STUDENT), compute_keys(STUDENT, {"tasks": {"tagger": {"epochs": 1}}})
    ) == {"tagger", "small"}
    student = {"tasks": {"small": {"kind": "corrector", "teacher": "corrector"}}}
    assert not find_changed_stages(
        compute_keys(student), compute_keys(student, {"tasks": {"corrector": {"threshold": 0.9}}})
    )

    def compute_student_key(name, content):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(content)
        return compute_keys({"tasks": {"tagger": {"teacher": str(tmp_path / name)}}})["tagger"]

    assert (
        compute_student_key("a", "one")
        == compute_student_key("moved", "one")
        != compute_student_key("b", "two")
    )


def test_student_test_in_the_teachers_training_data_stops_the_run(tmp_path):
    source = load_smoke_settings().tasks["tagger"].train[0].model_dump() | {"lines": [0, 4]}
    student = {"tasks": {"small": STUDENT["tasks"]["small"] | {"tests": {"own": source}}}}
    with pytest.raises(UserError, match=r"4 of the 4 examples of tasks\.small\.tests\.own .* teacher tagger"):
        run_stages(load_smoke_settings(student), ["small"], tmp_path, cores=1)
    assert not (tmp_path / "trainings").exists()
    check_teacher_overlap(
        load_smoke_settings(student, {"tasks": {"tagger": {"tests": {"excluded": source}}}}), "small"
    )


def test_teacher_overlap_is_checked_through_a_chain_of_teachers(caplog):
    pairs = load_smoke_settings().tasks["corrector"].train[0].model_dump()
    tasks = {
        "medium": {"kind": "corrector", "teacher": "corrector", "train": [pairs | {"lines": [12, None]}]},
        "small": {"kind": "corrector", "teacher": "medium"},
    }
    check_teacher_overlap(
        load_smoke_settings({"tasks": {"small": tasks["small"] | {"teacher": "corrector"}}}), "small"
    )
    assert not caplog.messages
    tasks["small"]["dev"] = [pairs | {"lines": [0, 12]}]
    with pytest.raises(UserError, match=r"tasks\.small\.dev .* teacher corrector"):
        check_teacher_overlap(load_smoke_settings({"tasks": tasks}), "small")


def test_keep_layers_repeats_no_pretraining(compute_keys):
    assert find_changed_stages(compute_keys(), compute_keys({"backbone": {"keep_layers": 1}})) == {
        "corrector",
        "tagger",
    }


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"tasks": {"tagger": {"teacher": "corrector"}}}, "its teacher corrector is a corrector"),
        ({"tasks": {"tagger": {"teacher": "small"}} | STUDENT["tasks"]}, "tagger ← small ← tagger"),
        ({"tasks": {"tagger": {"unlabelled": [{"path": "a.txt"}]}}}, "needs a `teacher`"),
        (
            {"tasks": {"small": {"kind": "tagger", "teacher": "tager", "train": [{"path": "a"}]}}},
            "tager.*tagger",
        ),
        (
            {"tasks": {"small": {"kind": "corrector", "teacher": "corrector", "length": 64}}},
            "at most its teacher's, which is 32",
        ),
        ({"tasks": {"small": STUDENT["tasks"]["small"] | {"temperature": 2}}}, "temperature"),
        ({"backbone": {"keep_layers": [1, 2]}}, "starts with 0"),
        ({"tasks": {"tagger": {"teacher": "results/bundles/tagger"}}}, "tasks.tagger would replace"),
        ({"backbone": {"start_from": "results/bundles/tagger"}}, "tasks.tagger would replace"),
    ],
)
def test_invalid_teacher_and_backbone_settings_are_rejected(
    compute_keys, layer, message, tmp_path, monkeypatch
):
    (tmp_path / "results" / "bundles" / "tagger").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        compute_keys(layer)


def test_teacher_is_credited_by_hub_id_or_task_data():
    student_task = {"train": [{"path": "own.txt", "terms": "mine"}]}
    settings = load_smoke_settings(STUDENT, {"tasks": {"small": student_task, "tagger": {"teacher": "a/b"}}})
    (hub,) = build_teacher_credits(settings, "tagger", "a/b")
    assert (hub.use, hub.origin) == ("Teacher", "Hugging Face model a/b")
    task, *data = build_teacher_credits(settings, "small", None)
    assert task.name == "tagger" and {credit.use for credit in data} == {"Fine-tuning", "Development"}
    assert all(credit.inherited and "Apache" in credit.terms for credit in data)


def test_workflow_imports_a_teacher_and_credits_its_data(smoke_results, results):
    teacher = smoke_results / "bundles" / "tagger"
    task = {"teacher": str(teacher), "epochs": 1, "keep_best": True}
    settings = load_smoke_settings(
        {"backbone": {"keep_layers": 1}, "tasks": {"tagger": task | {"tests": {"pd1998": None}}}}
    )
    jobs = run_stages(settings, ["results/bundles/tagger"], results, cores=1)
    assert {"keep_layers", "import_teacher tagger", "tagger"} <= jobs.keys() and "pretrain" not in jobs
    training = json.loads((get_stage_output(settings, results, "task", "tagger") / "bertc.json").read_text())[
        "info"
    ]["training"]
    # The corpus sources include the tagged file, with its development lines.
    assert training["unlabelled_overlapping_dev_or_tests"] >= 4 and "best_step" in training
    credits = load_bundle(results / "bundles" / "tagger").provenance
    assert {"Teacher", "Unlabelled text"} <= {credit.use for credit in credits if not credit.inherited}
    assert {credit._replace(inherited=True) for credit in load_bundle(teacher).provenance} <= {*credits}
    assert str(smoke_results) not in (results / "bundles" / "tagger" / "README.md").read_text("utf-8")
