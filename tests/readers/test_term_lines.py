"""A list's line is one term unless the file has a known layout, and an ambiguous list is rejected."""

import random
from importlib.resources import files

import pytest

from bertc.errors import UserError
from bertc.readers.terms import read_terms
from bertc.settings import Source

WORDS = [
    "云计算",
    "留置权",
    "冷萃咖啡",
    "阿司匹林",
    "布洛芬",
    "编译器",
    "字符串",
    "客户端",
    "房地产",
    "望舒桥",
]
NAMES = [
    "iPhone 15",
    "歼 20",
    "vitamin c",
    "维生素 c",
    "小米 14",
    "小米 14 pro",
    "华为 Mate 60",
    "Windows NT",
]
NAMES += [
    "走私、贩卖罪",
    "1,2-二氯乙烷",
    "Hello, world",
    "米/s",
    "阿莫西林 250 mg",
    "微信 app",
    "360 安全卫士",
]


@pytest.fixture
def read_lines(tmp_path):
    def read(lines, **settings):
        path = tmp_path / "terms.txt"
        path.write_text("\r\n".join(lines), encoding="utf-8-sig")
        return read_terms(Source(path=str(path), **settings))

    return read


@pytest.mark.parametrize(
    "lines",
    [
        ["iPhone 15"],
        ["歼 20"],
        ["vitamin c"],
        ["维生素 C"],
        ["iPhone 15", "歼 20"],
        ["iPhone 15", "歼 20", "vitamin c"],
        ["1 号线", "2 号线", "3 号线"],
        ["1 号线"],
        ["1,2-二氯乙烷", "2,4-二硝基苯酚"],
        ["小米 13", "小米 14"],
        ["维生素 a", "维生素 c"],
        ["iPhone 15 pro", "iPhone 15 pro max"],
        [*WORDS, *NAMES],
    ],
    ids=" | ".join,
)
def test_lines_are_taken_whole(read_lines, lines):
    assert read_lines(lines) == dict.fromkeys(lines)


def test_no_mixture_of_names_and_words_is_truncated(read_lines):
    generator, accepted_count = random.Random(0), 0
    for _ in range(200):
        lines = generator.sample(WORDS + NAMES, generator.randint(1, 12))
        try:
            terms = read_lines(lines)
        except UserError as error:
            assert "It is either" in str(error)
        else:
            assert terms == dict.fromkeys(lines)
            accepted_count += 1
    assert accepted_count > 180


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["iPhone 15\tnz", "歼 20\t3", "vitamin c"], {"iPhone 15": "nz", "歼 20": None, "vitamin c": None}),
        (["5G畅享包 nz", "iPhone 15"], {"5G畅享包": "nz", "iPhone 15": None}),
        (
            ["云计算 5", "李小福 2 nr", "台中", "c++ 3"],
            {"云计算": None, "李小福": "nr", "台中": None, "c++": None},
        ),
        (["ChatGPT 100 nz", "OpenAI 100 nt"], {"ChatGPT": "nz", "OpenAI": "nt"}),
        (["留置权 n", "高兴 a", "的 u"], {"留置权": "n", "高兴": "a", "的": "u"}),
        (["词语 词频", "云计算 5", "iPhone 15 2"], {"云计算": None, "iPhone 15": None}),
        (["word frequency", "云计算 5"], {"云计算": None}),
        (["词语 词性", "iPhone 15 nz", "布洛芬 drug"], {"iPhone 15": "nz", "布洛芬": "drug"}),
        (['"小米 14"', "iPhone 15 1"], {"小米 14": None, "iPhone 15": None}),
        (["1. iPhone 15", "2. 歼 20"], {"iPhone 15": None, "歼 20": None}),
        ([f"{word} {index + 1}" for index, word in enumerate(WORDS)], dict.fromkeys(WORDS)),
    ],
)
def test_a_known_layout_gives_its_fields(read_lines, lines, expected):
    assert read_lines(lines) == expected


@pytest.mark.parametrize(
    ("lines", "whole_term", "split_interpretation"),
    [
        (["小米 14", "魅族 21"], "小米 14", "'小米' with frequency 14"),
        (["iPhone 15", "云计算 5"], "iPhone 15", "'iPhone' with frequency 15"),
        (["冷萃咖啡 3 nz", "iPhone 15"], "iPhone 15", "'iPhone' with frequency 15"),
        (["冷萃咖啡 nz", "小米 14"], "小米 14", "'小米' with frequency 14"),
        ([*WORDS, "华为 Mate 1"], "华为 Mate 1", "'华为 Mate' with frequency 1"),
        (["维生素 c"], "维生素 c", "'维生素' with part of speech c"),
        (["微信 app", "支付宝 app"], "微信 app", "'微信' with part of speech app"),
        (["1 号线", "2 号楼"], "1 号线", "row number 1 and the term '号线'"),
        (["冷萃咖啡、留置权"], "冷萃咖啡、留置权", "several values"),
        ([f"{character} 7" for character in "的一是了我不人在他有"], "的 7", "'的' with frequency 7"),
    ],
)
def test_ambiguous_list_is_rejected_with_both_interpretations(
    read_lines, lines, whole_term, split_interpretation
):
    with pytest.raises(UserError, match=f"either the term '{whole_term}', or .*{split_interpretation}"):
        read_lines(lines)
    assert read_lines(lines, column="A") == dict.fromkeys(lines)


def test_a_sample_of_jieba_s_dictionary_is_read_as_jieba_reads_it(read_lines):
    pytest.importorskip("jieba", reason="needs jieba's dictionary")
    lines = (files("jieba") / "dict.txt").read_text("utf-8").splitlines()
    lines = lines[:30] + lines[::200]
    assert read_lines(lines) == {word: tag for word, _, tag in map(str.split, lines)}


@pytest.mark.parametrize("field", ["IT", "law", "medical"])
def test_thuocl_lists(shared_data, field):
    path = shared_data / "word_lists" / f"THUOCL_{field}.txt"
    expected = {line.split("\t")[0].strip() for line in path.read_text("utf-8-sig").splitlines()}
    assert read_terms(Source(path=str(path))).keys() == expected
