import re
import runpy

import pytest
import yaml

from bertc.kinds import get_task_kinds
from bertc.settings import Settings
from bertc.settings.config_file import iter_section_classes
from bertc.settings.load import HOME, load_settings

PAGE = (HOME / "docs" / "configuration.md").read_text("utf-8")
SCRIPT = runpy.run_path(str(HOME / "scripts" / "settings_reference.py"))


def find_section_classes(section):
    annotations = [field.annotation for field in section.model_fields.values()]
    children = [child for annotation in annotations for child in iter_section_classes(annotation)]
    return {section}.union(*map(find_section_classes, children))


def read_documented_cells(section, part_name=None):
    """Return each setting's cell for an instance of `section`: its recipe value, or else its default."""
    headings = {section_class: heading for section_class, heading, _ in SCRIPT["SECTIONS"]}
    defaults, recipe_values = {}, {}
    for base in filter(headings.get, reversed(section.__mro__)):
        text = re.search(rf"(?ms)^## {headings[base]}\n(.*?)^#", PAGE)[1]
        header, *rows = (
            [cell.strip() for cell in line.split("|")] for line in re.findall(r"(?m)^\| (.*)", text)
        )
        for row in rows:
            cells, name = dict(zip(header, row, strict=True)), row[0].strip("`")
            assert cells["Meaning"], name
            defaults[name] = cells["Default"]
            if cell := cells.get(f"Recipe `{part_name}`"):
                recipe_values[name] = cell
    return defaults | recipe_values


def test_reference_is_up_to_date():
    reference = PAGE.partition(SCRIPT["MARKER"])[2]
    assert reference == SCRIPT["generate_reference"](), "Run: python scripts/settings_reference.py"


def test_reference_lists_every_setting():
    for section in set().union(*map(find_section_classes, [Settings, *get_task_kinds().values()])) - {
        Settings
    }:
        assert read_documented_cells(section).keys() == section.model_fields.keys(), section
    sections = {heading for _, heading, _ in SCRIPT["SECTIONS"]} | {"further", "removed"}
    assert read_documented_cells(Settings).keys() == Settings.model_fields.keys() - sections


@pytest.mark.parametrize(
    "name", ["vocab", "errors", "backbone", "pretrain", "further", "run", *get_task_kinds()]
)
def test_documented_values_are_the_effective_values_of_a_user_config(name):
    is_task = name in get_task_kinds()
    settings = load_settings({"tasks": {"mine": {"kind": name, "train": [{"path": "a"}]}}} if is_task else {})
    section = settings.tasks["mine"] if is_task else getattr(settings, name)
    cells = read_documented_cells(type(section), name)
    if name == "tagger":
        cells["epochs"] = ""  # It is not inherited with a new `train`.
    documented = {field: yaml.safe_load(cell.strip("`")) for field, cell in cells.items() if cell != "set"}
    data_fields = {"kind", "train", "dev", "tests", "strokes"}
    data = section.model_dump(include=data_fields)
    assert type(section).model_validate(documented | data) == section


def test_example_is_a_valid_config():
    example = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])
    assert load_settings(example).tasks["sentiment"].train[0].label == "stars"


def test_every_link_in_the_manual_resolves():
    broken_links = []
    for page in [*HOME.glob("*.md"), *HOME.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            text = target.read_text("utf-8") if anchor and target.is_file() else ""
            headings = re.findall(r"(?m)^#+ (.*)", text)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken_links.append(f"{page.name}: {file}#{anchor}")
    assert broken_links == []
