import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from predict_bundles import TEXT, rigged_corrector, wild_bundle

from bertc import Corrector
from bertc.bundles.bundle import load_bundle
from bertc.errors import UserError
from bertc.settings import Run
from bertc.tasks.corrector.confusions import AFTER, BEFORE, EXTRA, SWAPPED
from bertc.tasks.corrector.edits import Alternative, Edit
from bertc.tasks.corrector.traditional import may_simplify
from bertc.text.han import is_han
from bertc.text.scripts import detect_script
from bertc.text.windows import split_sentences

KNOWN_CHARACTERS = st.sampled_from("".join(TEXT[:4]) + " \n\r\u3000\ud800𠮷👩\u200d[MASK]")
TEXTS = st.text(st.characters() | KNOWN_CHARACTERS | KNOWN_CHARACTERS, max_size=90)
property_settings = settings(derandomize=True, max_examples=40, deadline=None)


@pytest.fixture(scope="module")
def rule_corrector():
    return Corrector(rigged_corrector())


@pytest.fixture(scope="module")
def random_corrector():
    return Corrector(wild_bundle(), Run(device="cpu"))


def strip_confidences(edits):
    return [edit[:4] for edit in edits]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("周末 我们去 图书官 看书", [(9, 10, "官", "馆")]),
        ("店名叫“𠮷家”……味道很不措", [(13, 14, "措", "错")]),
        ("\ufeff👩‍💻 the tea\r\n\t１２ 包果\x00", [(19, 20, "果", "裹")]),
        ("请把 Tea 和 RGB 两列导出为CSV", []),
        ("仓库今天照常发货。" * 120 + "请及时查收包果。", [(1086, 1087, "果", "裹")]),
        ("仓库" * 500 + "果" + "今天" * 100 + "措", [(1000, 1001, "果", "裹"), (1201, 1202, "措", "错")]),
    ],
    ids=["spaces", "rare", "controls", "latin", "sentences", "unpunctuated"],
)
def test_edit_offsets_index_the_input_string(rule_corrector, text, expected):
    assert strip_confidences(rule_corrector.check(text)) == expected


def test_blank_texts_and_empty_lists_are_unchanged(rule_corrector):
    texts = ["", "　", "\r\n", "下雨了。　"]
    assert rule_corrector.correct(texts) == rule_corrector.correct(iter(texts)) == texts
    assert rule_corrector.check(texts) == [[], [], [], []]
    assert (
        rule_corrector.correct([]),
        rule_corrector.check([]),
        rule_corrector.correct(""),
        rule_corrector.check(""),
    ) == ([], [], "", [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("這部名著談到乾坤與頭髮。", "這部名著談到乾坤與頭髮。"),
        ("妳的頭髮在這裡", "妳的頭髮再這裡"),
        ("他們與圖書官", "他們與圖書館"),
        ("乾杯！看著我", "乾杯！看著我"),
        ("图书官", "图书馆"),
        ("不措", "不错"),
        ("他看著窗外说话", "他看着窗外说话"),
        ("请妳说话", "请你说话"),
        ("他看著這裡。他看著这边。", "他看著這裡。他看着这边。"),
    ],
)
def test_traditional_text_is_preserved_and_isolated_traditional_characters_are_corrected(
    rule_corrector, text, expected
):
    assert rule_corrector.correct(text) == expected


def test_protected_words_never_change(rule_corrector, random_corrector):
    text, names = "故事里的船长叫蓝青天，店名是衣见钟情。", ["蓝青天", "衣见钟情"]
    assert rule_corrector.correct(text + "蓝衣") == "故事里的船长叫兰青天，店名是一见钟情。兰一"
    assert rule_corrector.correct(text + "蓝衣", protect=["", *names]) == text + "兰一"
    assert rule_corrector.correct("蓝衣果官", protect=["蓝衣", "衣果"]) == "蓝衣果馆"
    assert rule_corrector.correct("蓝衣，衣蓝", protect="蓝衣") == "蓝衣，一兰"
    output = random_corrector.correct(text, threshold=0, protect=names)
    assert all(name in output for name in names) and output[:2] != text[:2]


def test_replacement_pairs_override_model_but_not_protected_words(rule_corrector):
    pairs = {"wifu": "Wi-Fi", "图书": "书", "图书官": "阅览室", "蓝青": "蓝青", "青天": "晴天", "的的": ""}
    text = "wifu图书官的的蓝青包果，青天。图书"
    assert rule_corrector.correct(text, replace=pairs) == "Wi-Fi阅览室蓝青包裹，晴天。书"
    assert rule_corrector.check(text, 1, replace=pairs)[1] == Edit(4, 7, "图书官", "阅览室", 1.0)
    assert rule_corrector.correct("图书官", replace=pairs, protect=["官"]) == "书官"


@pytest.mark.parametrize("threshold", [-0.1, 70, float("nan")])
def test_threshold_outside_unit_interval_is_rejected(rule_corrector, threshold):
    with pytest.raises(UserError, match="from 0 to 1"):
        rule_corrector.check("好", threshold)


def test_non_string_item_is_reported_by_index(rule_corrector):
    with pytest.raises(UserError, match="Item 1 is a float"):
        rule_corrector.correct(["好", float("nan")])


@pytest.mark.parametrize("option", [{"device": "gpu"}, {"precision": "fp16"}])
def test_invalid_option_is_reported_by_name(option):
    with pytest.raises(UserError, match=f"{next(iter(option))} must be"):
        Corrector.from_pretrained("unread", **option)


def test_confidence_is_penalized_softmax_of_best_other_han_token():
    bundle, text = wild_bundle(), TEXT[1][:15]
    ids = bundle.tokenizer.encode([text]).ids.tolist()
    logits = bundle.encoder.compute_logits(bundle.encoder(torch.tensor([ids]), torch.arange(len(ids))[None]))[
        0
    ]
    expected = []
    for index, source_id in enumerate(ids):
        confusable_ids = {source_id} | {
            right for wrong, right in bundle.head["confusions"].tolist() if wrong == source_id
        }
        penalties = torch.tensor(
            [0 if token_id in confusable_ids else 2 for token_id in range(logits.shape[1])]
        )
        probabilities = zip(
            (logits[index] - penalties).softmax(0).tolist(), bundle.tokenizer.id_to_token, strict=True
        )
        confidence, right = max(pair for pair in probabilities if is_han(pair[1]) and pair[1] != text[index])
        if is_han(text[index]):
            expected.append((index, index + 1, text[index], right, pytest.approx(confidence, abs=1e-4)))
    assert Corrector(bundle, Run(precision="fp32")).check(text, 0) == expected


def test_threshold_only_filters_edits(random_corrector):
    all_edits = random_corrector.check(TEXT, 0)
    exact = all_edits[0][0].confidence
    for threshold in (0.05, 0.5, 0.95, 1, exact, exact + 1e-12):
        expected = [[edit for edit in edits if edit.confidence >= threshold] for edits in all_edits]
        assert random_corrector.check(TEXT, threshold) == expected
    assert (
        0
        < sum(map(len, random_corrector.check(TEXT, 0.95)))
        < sum(map(len, random_corrector.check(TEXT, 0.5)))
    )


@property_settings
@given(TEXTS, st.sampled_from([0, 0.3]))
def test_output_differs_from_input_exactly_by_han_edits(random_corrector, text, threshold):
    edits, output = random_corrector.check(text, threshold), random_corrector.correct(text, threshold)
    expected = [
        (index, index + 1, old, new)
        for index, (old, new) in enumerate(zip(text, output, strict=True))
        if old != new
    ]
    assert expected == strip_confidences(edits)
    assert all(
        is_han(edit.wrong) and is_han(edit.right) and threshold <= edit.confidence <= 1 for edit in edits
    )


@property_settings
@given(st.lists(TEXTS, max_size=4))
def test_sentences_are_checked_independently(random_corrector, texts):
    for text, edits in zip(texts, random_corrector.check(texts), strict=True):
        assert edits == [
            edit._replace(start=edit.start + start, end=edit.end + start)
            for start, end in split_sentences(text)
            for edit in random_corrector.check(text[start:end])
        ]


@property_settings
@given(TEXTS, st.integers(0, 90), st.integers(1, 5))
def test_any_substring_can_be_protected(random_corrector, text, start, length):
    word = text[start : start + length]
    edits = random_corrector.check(text, 0, protect=[word])
    protected_offsets = {
        n + k for n in range(len(text)) if text.startswith(word, n) for k in range(len(word))
    }
    assert edits == [edit for edit in random_corrector.check(text, 0) if edit.start not in protected_offsets]
    assert all(first.end <= second.start for first, second in pairwise(edits))


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)  # With an odd thread count, a work partition ends inside a SIMD vector.
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="bit equality rests on oneDNN")
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_batch_is_bitwise_equal_to_single_calls(precision, three_threads):
    corrector = Corrector(wild_bundle(), Run(device="cpu", precision=precision))
    texts = ["‘好’—", "好", "天", *(line[:size] for line in TEXT[:12] for size in (2, 13, 99)), "山水" * 99]
    assert corrector.check(texts) == [corrector.check(text) for text in texts]


def test_a_batch_of_real_sentences_equals_single_calls(random_corrector, shared_data):
    lines = (shared_data / "labelled/sighan/sighan14_train.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["source"] for line in lines[:300]]
    assert random_corrector.check(texts) == [random_corrector.check(text) for text in texts]


def test_eight_threads_share_a_model(random_corrector):
    texts = ["列车准点到站。", *TEXT]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(random_corrector.check, texts)) == [
            random_corrector.check(text) for text in texts
        ]
    assert torch.backends.cuda.math_sdp_enabled()


def test_released_corrector_matches_published_predictions(shared_data):
    directory = shared_data / "released_layout/corrector"
    corrector = Corrector.from_pretrained(directory, precision="fp32")
    pieces, compared_count = load_bundle(directory).tokenizer.id_to_token, 0
    assert corrector.threshold == 0.7
    for case in json.loads((directory / "expected.json").read_text(encoding="utf-8")):
        text, edits = case["text"], {edit.start: edit for edit in corrector.check(case["text"], 0)}
        for index, (top, probability) in enumerate(
            zip(case["top_ids"], case["top_probabilities"], strict=True)
        ):
            if not is_han(pieces[case["ids"][index]]):
                assert index not in edits
            elif is_han(pieces[top]) and not may_simplify(text[index], pieces[top], detect_script(text)):
                assert edits[index][3:] == (pieces[top], pytest.approx(probability, abs=5e-5))
                compared_count += 1
    assert compared_count >= 20


def test_bundle_terms_block_model_edits_but_not_replacement_pairs():
    corrector = Corrector(replace(rigged_corrector(), terms={"衣见钟情": None}))
    assert corrector.correct("衣见钟情很不措") == "衣见钟情很不错"
    assert corrector.correct("衣见钟情", replace={"衣见": "一见"}) == "一见钟情"


def test_an_edit_unpacks_as_five_fields_and_keeps_its_alternatives():
    edit = Edit(2, 2, "", "行", 0.8, [Alternative("办", 0.1)])
    assert tuple(edit) == (2, 2, "", "行", 0.8)
    moved = pickle.loads(pickle.dumps(edit._replace(start=3, end=3)))._asdict()
    assert json.loads(json.dumps(moved)) == {
        **{"start": 3, "end": 3, "wrong": "", "right": "行", "confidence": 0.8, "kind": "insert"},
        "alternatives": [{"right": "办", "confidence": 0.1}],
    }


def test_replace_kind_preserves_length_for_any_pairs(rule_corrector):
    text, pairs = "wifu的的包果", {"wifu": "Wi-Fi", "的的": ""}
    assert [edit.kind for edit in rule_corrector.check(text, replace=pairs)] == [
        "replace",
        "delete",
        "replace",
    ]
    assert rule_corrector.correct(text, replace=pairs, kinds=["replace"]) == "wifu的的包裹"
    assert rule_corrector.correct(text, replace=pairs, kinds="delete") == "wifu包果"
    with pytest.raises(UserError, match="not swap"):
        rule_corrector.check(text, kinds=["swap"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("他很难适应症状的变化。", None),
        ("这种药的适应症很多。", "这种药的适应证很多。"),
        ("不要拿这件事做文章。", None),
        ("写一篇做文。", "写一篇作文。"),
        ("请填写银行帐号。", "请填写银行账号。"),
        ("teh tehran\ud800", "the tehran\ud800"),
        ("家裏面", "家裡面"),
    ],
)
def test_pairs_do_not_match_across_word_boundaries(rule_corrector, text, expected):
    pairs = {"适应症": "适应证", "做文": "作文", "帐号": "账号", "teh": "the", "裏": "裡"}
    assert rule_corrector.correct(text, 1, replace=pairs) == (expected or text)


def build_length_bundle():
    """Return a bundle that also deletes 名 and 坤, inserts 见 after 船 and before 钟, and swaps at 故."""
    bundle = rigged_corrector()
    embedding, pieces = bundle.encoder.embedding, bundle.tokenizer.id_to_token
    embedding[pieces.index("见")] = 1.5 * embedding[bundle.tokenizer.mask_id]
    embedding[pieces.index("情")] = 1.4 * embedding[bundle.tokenizer.mask_id]
    outputs = {"名": EXTRA, "坤": EXTRA, "船": AFTER, "钟": BEFORE, "故": SWAPPED}
    ids = torch.tensor([[pieces.index(character)] for character in outputs])
    states = bundle.encoder(ids, torch.zeros_like(ids))[:, 0]
    outer = torch.zeros(6, len(outputs))
    outer[list(outputs.values()), range(len(outputs))] = torch.tensor([1.6, 1.4, 4, 4, 2])
    bundle.head = {
        "edits.inner.weight": 10 * states / states.square().sum(1, keepdim=True),
        "edits.inner.bias": torch.full((len(outputs),), -5.0),
        "edits.outer.weight": outer,
        "edits.outer.bias": torch.full((6,), -6.0),
    }
    bundle.info |= {"changes_length": True, "thresholds": {"replace": 0.7, "insert": 0.4, "delete": 0.5}}
    return bundle


@pytest.fixture(scope="module")
def length_corrector():
    return Corrector(build_length_bundle())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("天天名天", [(2, 3, "名", "")]),
        ("天名坤天 名 坤。名", [(1, 3, "名坤", ""), (5, 6, "名", ""), (7, 8, "坤", ""), (9, 10, "名", "")]),
        ("天名名天", [(2, 3, "名", "")]),
        ("名坤名坤", [(2, 4, "名坤", "")]),
        ("天船。天船", [(2, 2, "", "见"), (5, 5, "", "见")]),
        ("天。钟天 tea钟", [(2, 2, "", "见"), (8, 8, "", "见")]),
        ("天故事包果故。故故", [(1, 3, "故事", "事故"), (4, 5, "果", "裹")]),
    ],
)
def test_head_deletes_inserts_and_swaps_at_input_offsets(length_corrector, text, expected):
    assert strip_confidences(length_corrector.check(text)) == expected


def test_insertion_has_alternatives_and_respects_protected_words(length_corrector):
    (edit,) = length_corrector.check("船天")
    assert edit.kind == "insert" and edit.alternatives[0].right == "情"
    assert edit.alternatives[0].confidence < edit.confidence
    assert (
        length_corrector.correct("船天，天船，天名", protect=["船天", "天船", "天名"]) == "船天，天船见，天名"
    )


def test_edit_kind_must_be_enabled_by_bundle_and_caller(length_corrector):
    text, bundle = "船天名天包果", build_length_bundle()
    assert length_corrector.correct(text) == "船见天天包裹"
    assert length_corrector.correct(text, kinds=["replace"]) == "船天名天包裹"
    bundle.info["thresholds"] = {"replace": 0.7, "delete": 0.99}
    assert [Corrector(bundle).correct(text, threshold) for threshold in (None, 0.5)] == [
        "船天名天包裹",
        "船天天包裹",
    ]


@property_settings
@given(st.text(st.sampled_from("名坤船钟故果天天 。a𠮷\n"), max_size=30), st.booleans())
def test_edits_never_overlap_and_threshold_only_filters(text, has_reranker):
    bundle = build_length_bundle()
    bundle.info |= {"judge": {"delete": {"first_reading": 1, "repeat": -1}}} if has_reranker else {}
    corrector = Corrector(bundle)
    edits = corrector.check(text, 0.3)
    assert all(first.end <= second.start for first, second in pairwise(edits))
    assert all(
        text[edit.start : edit.end] == edit.wrong and all(map(is_han, edit.wrong + edit.right))
        for edit in edits
    )
    assert corrector.check(text, 0.8) == [edit for edit in edits if edit.confidence >= 0.8]


DRUGS = ["阿莫西林", "奥美拉唑", "吗丁啉", "二甲双胍", "氯雷他定", "左氧氟沙星", "黄芪", "输卵管炎"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("要买点阿莫细林吃。", "要买点阿莫西林吃。"),
        ("好。他开了奥美拉坐和吗丁啉。", "好。他开了奥美拉唑和吗丁啉。"),
        ("可以服用二甲双瓜", "可以服用二甲双胍"),
        ("绿雷他定和左氧氟沙新", "氯雷他定和左氧氟沙星"),
        ("长期服药，举着黄旗。", None),
        ("她得了输卵管癌。", None),
        ("阿莫大林和阿莫", None),
    ],
)
def test_fuzzy_matches_are_corrected_to_unseen_terms(rule_corrector, text, expected):
    assert rule_corrector.correct(text, terms=DRUGS) == (expected or text)


@pytest.mark.parametrize(
    ("text", "term", "expected"),
    [
        ("导航到忘书桥地铁站", "望舒桥", "导航到望舒桥地铁站"),
        ("导航到旺叔乔地铁站", "望舒桥", "导航到望舒桥地铁站"),
        ("導 航 到 忘 書 喬", "望舒桥", "導 航 到 望 舒 橋"),
        ("他去了常乐仿", "长乐坊", "他去了长乐坊"),
        ("他在市第一人民民医院工作。", "市第一人民医院", "他在市第一人民医院工作。"),
        ("他在苏州市第一人医院工作。", "苏州市第一人民医院", "他在苏州市第一人民医院工作。"),
        ("要买点左氧沙星吃。", "左氧氟沙星", "要买点左氧氟沙星吃。"),
        ("他开了奥美拉。", "奥美拉唑", "他开了奥美拉唑。"),
        ("去望舒舒桥，望望舒桥，望舒桥桥。", "望舒桥", "去望舒桥，望舒桥，望舒桥。"),
        ("他希望书桥能建成。", "望舒桥", None),
        ("希望望舒桥桥面平整。", "望舒桥", None),
        ("他是大学学生。", "大学生", None),
        ("由清华大学出版。", "清华大学出版社", None),
        ("他住在新北市板桥区。", "北京市", None),
        ("这是代理人。", "戴丽仁", None),
    ],
)
def test_homophones_and_missing_or_doubled_characters_are_corrected_to_terms(
    rule_corrector, text, term, expected
):
    assert rule_corrector.correct(text, terms=[term], protect="在") == (expected or text)


def test_term_variants_respect_kinds_and_other_terms(rule_corrector):
    assert strip_confidences(rule_corrector.check("左氧沙星", terms=DRUGS)) == [(2, 2, "", "氟")]
    assert rule_corrector.check("左氧沙星", terms=DRUGS, kinds="replace") == []
    assert rule_corrector.check("左氧沙星", terms=[*DRUGS, "左氧沙星"]) == []
    assert rule_corrector.correct("阿莫西淋", terms=DRUGS) == "阿莫西林"


def test_fuzzy_match_overrides_model_but_not_protected_words_or_terms(rule_corrector):
    assert strip_confidences(rule_corrector.check("阿莫细林", terms=DRUGS)) == [(2, 3, "细", "西")]
    assert rule_corrector.check("阿莫细林", terms=DRUGS, protect=["细林"]) == []
    assert rule_corrector.check("阿莫细林", terms=[*DRUGS, "阿莫细林"]) == []
    assert rule_corrector.check("阿莫细林", 1, terms=DRUGS) == []
    assert rule_corrector.correct("衣见钟晴", terms="衣见钟情") == "衣见钟情"


def test_bundle_terms_are_fuzzily_matched_except_in_old_formats():
    old = replace(rigged_corrector(), terms=dict.fromkeys(DRUGS))
    new = replace(old, info=old.info | {"thresholds": {"replace": 0.7}})
    assert [Corrector(bundle).correct("阿莫细林") for bundle in (old, new)] == ["阿莫细林", "阿莫西林"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("办理５Ｇ畅想包", {"replace": {"5G畅想包": "5G畅享包"}}, "办理5G畅享包"),
        ("办理5G畅想包", {"replace": {"５Ｇ畅想包": "５Ｇ畅享包"}}, "办理５Ｇ畅享包"),
        ("５Ｇ和5G", {"replace": {"５Ｇ": "5G"}}, "5G和5G"),
        ("５Ｇ和5G", {"replace": {"5G": "甲", "５Ｇ": "乙"}}, "乙和甲"),
        ("５Ｇ", {"replace": {"5G": "5G"}}, "５Ｇ"),
        ("3.14．", {"replace": {"．": "。"}}, "3.14。"),
        ("（Ａ）包果", {"protect": ["(A)包果"]}, "（Ａ）包果"),
        ("A 包果", {"protect": ["A\xa0包果"]}, "A 包果"),
        ("A包果", {"terms": ["Ａ包果"]}, "A包果"),
        ("Ｂ型阿莫细林", {"terms": ["B型阿莫西林"]}, "Ｂ型阿莫西林"),
    ],
)
def test_lists_match_text_of_either_width(rule_corrector, text, options, expected):
    assert rule_corrector.correct(text, **options) == expected
    assert all(edit.wrong != edit.right for edit in rule_corrector.check(text, **options))


def test_assigning_the_threshold_equals_passing_it():
    bundle, texts = wild_bundle(), [*TEXT[:4], "阿莫细林"]
    assigned, reference = (Corrector(bundle, Run(device="cpu")) for _ in range(2))
    edit_counts = []
    for threshold in (0.0, 1.0):
        assigned.threshold = threshold
        edits = assigned.check(texts, terms=DRUGS)
        assert assigned.threshold == threshold and edits == reference.check(texts, threshold, terms=DRUGS)
        edit_counts.append(sum(map(len, edits)))
    assert edit_counts[0] > edit_counts[1] and reference.threshold == bundle.info["threshold"]
    with pytest.raises(UserError, match="from 0 to 1"):
        assigned.threshold = 2
