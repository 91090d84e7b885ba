"""Radicals and compatibility ideographs, which replace unified ideographs in text extracted from PDFs."""

import unicodedata

from predict_bundles import rigged_corrector

from bertc import Corrector
from bertc.text.han import is_han, normalize_homoglyphs
from bertc.text.windows import Windows

KANGXI = {unicodedata.normalize("NFKC", chr(point)): chr(point) for point in range(0x2F00, 0x2FD6)}
TO_HOMOGLYPHS = str.maketrans(KANGXI | {"门": "\u2ed4", "不": "\uf967"})


def test_homoglyphs_become_han_characters_and_others_are_unchanged():
    all_characters = "".join(map(chr, range(0x30000)))
    changed = {
        old: new
        for old, new in zip(all_characters, normalize_homoglyphs(all_characters), strict=True)
        if old != new
    }
    assert all(map(is_han, changed.values())) and {*KANGXI.values()} <= changed.keys()
    assert all("RADICAL" in name or "COMPATIBILITY" in name for name in map(unicodedata.name, changed))
    assert normalize_homoglyphs("\u2f2f\u2f08\u2ed3\u2ecb\u2f64\u2f3e\uf9dc，Ａ①") == "工人长车用户隆，Ａ①"


def test_corrector_edits_are_invariant_to_homoglyphs_and_preserve_source_text():
    corrector, text = Corrector(rigged_corrector()), "工人们在图书官门口，味道不措。"
    source_text = text.translate(TO_HOMOGLYPHS)
    for options in ({}, {"protect": ["不措"]}, {"replace": {"工人": "职工"}}):
        edits, expected = (corrector.check(variant, **options) for variant in (source_text, text))
        assert edits == [edit._replace(wrong=source_text[edit.start : edit.end]) for edit in expected] != []
    assert corrector.correct(source_text, replace={"工人": "工人"}).startswith(source_text[:2])
    assert corrector.correct(source_text, replace={source_text[0]: "工"}).startswith("工" + source_text[1])


def test_window_ids_are_invariant_to_homoglyphs():
    tokenizer, text = rigged_corrector().tokenizer, "工人不在门口"
    actual, expected = (
        Windows.from_inputs(tokenizer, [[variant]], 32) for variant in (text.translate(TO_HOMOGLYPHS), text)
    )
    assert actual.ids.tolist() == expected.ids.tolist()
