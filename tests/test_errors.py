"""`UserError` carries its file, line and setting as fields."""

import pickle

import pytest

from bertc.commands.options import open_file_source
from bertc.errors import UnreadableFileError, UserError
from bertc.readers.pairs import read_pairs
from bertc.settings import Source


def test_reader_error_has_file_line_and_setting(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("\nx,y\n我门,我们\n", "utf-8")
    with pytest.raises(UserError) as raised:
        list(read_pairs(Source(path=str(path))))
    error = raised.value
    assert (error.file, error.line, error.setting) == (path, 2, "column")
    assert str(error).startswith(f"{path}, line 2: ") and "Set the source's column to" in str(error)


def test_option_names_replace_settings_and_never_quoted_text(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("The source's url,{setting}\n我门,我们\n", "utf-8")
    with pytest.raises(UserError) as raised, open_file_source(path, "replace-", column=None) as source:
        list(read_pairs(source))
    assert "It has: The source's url, {setting}. Set --replace-column to" in str(raised.value)


def test_hint_is_omitted_if_a_setting_has_no_option():
    error = UserError("No label.", setting=("text", "label"), hint="Set {setting}.")
    assert str(error) == "No label. Set the source's text and label."
    error.option_names = {"text": "--text", "label": "--label"}
    assert str(error) == "No label. Set --text and --label."
    error.option_names = {"text": "--text"}
    assert str(error) == "No label."


@pytest.mark.parametrize("error_class", [UserError, UnreadableFileError])
def test_fields_survive_pickling_between_processes(error_class):
    error = error_class("Not JSON.", file="a.json", line=3, setting="format", hint="Set {setting}.")
    copy = pickle.loads(pickle.dumps(error))
    assert str(copy) == "a.json, line 3: Not JSON. Set the source's format."
    assert vars(copy) == vars(error)
