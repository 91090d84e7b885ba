import re

from pypinyin import lazy_pinyin

from bertc.text.pinyin import get_fuzzy_pinyin


def test_fuzzy_pinyin_matches_first_reading_of_pypinyin():
    characters = [*map(chr, range(0x4E00, 0x9FA6, 7)), *"女略嗯呣〇"]
    syllables = lazy_pinyin(characters, errors=lambda _: [""])
    assert list(map(get_fuzzy_pinyin, characters)) == [
        re.sub(r"(?<=[zcs])h|(?<=n)g", "", syllable) for syllable in syllables
    ]
    assert get_fuzzy_pinyin("张") == get_fuzzy_pinyin("赞") and get_fuzzy_pinyin("。") == ""
