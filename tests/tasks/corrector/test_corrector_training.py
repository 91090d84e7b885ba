import logging
import random
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
import torch
from corpus_samples import run_data_stages

from bertc import Corrector
from bertc.bundles.bundle import Bundle, save_bundle
from bertc.corpus.vocab import learn_tokenizer
from bertc.errors import UserError
from bertc.model.encoder import Encoder, EncoderShape
from bertc.readers.pairs import Pair
from bertc.settings.load import load_settings
from bertc.tasks.corrector.batches import CorrectorBatches, pack_pairs
from bertc.tasks.corrector.calibrate import calibrate
from bertc.tasks.corrector.confusions import EXTRA, SWAPPED
from bertc.tasks.corrector.data import read_data, split_held_out_sentences
from bertc.tasks.corrector.head import ConfusionTable
from bertc.tasks.corrector.length_errors import ABSENT
from bertc.tasks.corrector.train import CorrectionObjective, train
from bertc.text.fallbacks import add_ascii_fallbacks
from bertc.text.tokenizer import Tokenizer


def build_task(tmp_path, train, **task):
    """Return a corrector task that trains on the lines `train`. The text is model-written."""
    (tmp_path / "train.tsv").write_text("\n".join(train), encoding="utf-8")
    (tmp_path / "test.tsv").write_text("我们明天一起去图书官看书\t我们明天一起去图书馆看书", encoding="utf-8")
    files = {
        "train": [{"path": str(tmp_path / "train.tsv")}],
        "tests": {"sighan15": {"path": str(tmp_path / "test.tsv")}},
    }
    return load_settings({"tasks": {"corrector": files | task}}).tasks["corrector"]


def test_unusable_and_overlapping_pairs_are_reported_by_line(tmp_path, caplog):
    lines = [
        "味道很不措\t味道很不错",
        "请打开wifu开关\t请打开wifi开关",
        "明天开\t明天开会",
        "我门明天一起去图书馆看书\t我们明天一起去图书馆看书",
        "味道很不措\t味道很不错",
    ]
    with caplog.at_level(logging.WARNING):
        data = read_data(build_task(tmp_path, lines))
        data.log_excluded_pairs()
    (retained,), excluded_counts = data.sources, data.get_counts()["pairs_left_out"]
    assert [pair.line for pair in retained] == [1]
    assert sum(excluded_counts.values()) == len(excluded_counts) == 4
    for reason, line in (("not Han", 2), ("differ in length", 3), ("development set", 4), ("repeated", 5)):
        assert f"{reason}), at lines {line}" in caplog.text


def test_a_source_with_no_usable_pair_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"train\.tsv has no pair"):
        read_data(build_task(tmp_path, ["明天开\t明天开会"]))


def test_long_pairs_and_unknown_characters_keep_their_sides_aligned():
    tokenizer = learn_tokenizer(["味道很不错措 good"] * 5, 256)
    pairs = [
        Pair("味道很不措 good" * 9, "味道很不错 good" * 9, "", 1),
        Pair("𠮷道很不措", "味道很不错", "", 2),
    ]
    rows = pack_pairs(pairs, tokenizer, 16)
    differs = rows["ids"] != rows["written"]
    assert [tokenizer.id_to_token[id_] for id_ in rows["ids"][differs]] == ["错"] * 10
    assert [tokenizer.id_to_token[id_] for id_ in rows["written"][differs]] == ["措"] * 10


def test_false_positives_are_measured_on_documents_unused_for_calibration():
    calibration_half, evaluation_half = split_held_out_sentences(
        {"news": ["第一篇文章的开头。第一篇文章的结尾。好。", "第二篇文章的开头。"]}
    )
    assert calibration_half == {"news": ["第一篇文章的开头。", "第一篇文章的结尾。"]}
    assert evaluation_half == {"news": ["第二篇文章的开头。"]}


def test_the_detection_loss_is_focal():
    encoder, hidden = Encoder(EncoderShape(16, 1, 8, 1, 8, "rotary")), torch.ones(1, 2, 8)
    task = load_settings().tasks["corrector"]
    objective = CorrectionObjective(encoder, task.model_copy(update={"detection_weight": 0.3}), 1)
    objective.detection.weight.data.zero_()
    objective.detection.bias.data.fill_(np.log(0.2 / 0.8))
    batch = {"ids": [[1, 2]], "target_indices": [[0, 1]], "targets": [[1, 3]], "weights": [[0.5, 0.5]]}
    batch = {name: torch.tensor(values) for name, values in batch.items()}
    detection_loss = objective.compute_loss(hidden, batch) - CorrectionObjective(
        encoder, task, 1
    ).compute_loss(hidden, batch)
    assert detection_loss.item() == pytest.approx(
        -0.3 * (0.2**2 * np.log(0.8) + 0.8**2 * np.log(0.2)) / 2, abs=1e-5
    )


def test_dev_pairs_are_split_by_target_and_excluded_from_training(tmp_path):
    rng = random.Random(0)
    targets = ["".join(rng.choices("天地人山水风云花草木", k=20)) for _ in range(50)]
    data = read_data(
        build_task(tmp_path, [f"{typo}{target[1:]}\t{target}" for target in targets for typo in "甲乙"])
    )
    trained, dev = ({pair.target_text for pair in pairs} for pairs in (data.sources[0], data.dev))
    assert (len(trained), len(dev), len(data.dev)) == (45, 5, 10)
    assert trained | dev == set(targets)


def test_unequal_length_pairs_are_aligned_when_length_errors_are_enabled(tmp_path):
    lines = ["明天开\t明天开会", "按时服药药\t按时服药", "你好\t你好！"]
    data = read_data(build_task(tmp_path, lines, extra_rate=0.01))
    assert [pair.line for pair in data.train + data.dev] == [1, 2]
    tokenizer = learn_tokenizer(lines * 5, 512)
    rows = pack_pairs(data.train + data.dev, tokenizer, 16)
    pieces = dict(enumerate(tokenizer.id_to_token)) | {ABSENT: "_", tokenizer.pad_id: ""}
    source, target = ("".join(pieces[id_] for id_ in rows[side][0]) for side in ("written", "ids"))
    assert (source, target) == ("按时服药药明天开_", "按时服药_明天开会")


def test_a_shifted_pair_of_equal_length_has_no_absent_id_without_length_edits():
    pair = Pair("按时服药药明天开", "按时服药明天开会", "", 1)
    tokenizer = learn_tokenizer([pair.source_text, pair.target_text], 512)
    rows = pack_pairs([pair], tokenizer, 8, changes_length=False)
    for side, text in (("written", pair.source_text), ("ids", pair.target_text)):
        assert rows[side].tolist() == [tokenizer.encode([text]).ids.tolist()]


def test_uncased_vocabulary_encodes_capitals_and_curly_quotes():
    pieces = ["[PAD]", "[UNK]", "[MASK]", "a", "pdf", '"', "发", "群"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({token: index for index, token in enumerate(pieces)})
    )
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.add_special_tokens(pieces[:3])
    tokens = add_ascii_fallbacks(Tokenizer(backend)).encode(["发PDF“群”"])
    assert [pieces[id_] for id_ in tokens.ids] == ["发", "pdf", '"', "群", '"']
    assert tokens.starts.tolist() == [0, 1, 4, 5, 6]


def test_confusion_prior_adds_each_pairs_logit_bias():
    table = ConfusionTable(4, torch.tensor([[1, 2], [1, 3], [2, 1]]), torch.tensor([5.0, 3.0, 4.0]), 1.0)
    logits = table(torch.zeros(3, 4), torch.tensor([1, 2, 3]), torch.tensor([[0.0], [1.0], [0.0]]))
    assert logits.tolist() == [[0, 8, 6, 4], [0, 5, 10, 0], [0, 0, 0, 8]]


# Each character has one successor, so every error is detectable and a tiny model can learn to correct it.
CYCLE = "天地人山水风云花"


@pytest.fixture(scope="module")
def cycle(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("cycle"), random.Random(0)
    lines = [
        "".join((CYCLE * 3)[rng.randrange(8) :][: rng.randint(8, 14)] + "。" for _ in range(4))
        for _ in range(1500)
    ]
    (directory / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    (directory / "style.tsv").write_text("wrong\tright\nwifu\tWi-Fi\n", encoding="utf-8")
    task = {"train": [], "tokens": 150_000, "length": 16, "rows": 32, "rate": 1e-2, "error_rate": 0.01}
    task |= {"mask_rate": 0.1, "missing_rate": 0.06, "extra_rate": 0.1, "sentence_breaks": 1}
    task |= {"confusion_prior": True, "second_look": True, "replace": {"path": str(directory / "style.tsv")}}
    dev = [f"{CYCLE[:n]}{CYCLE[n + 1 :]}。\t{CYCLE}。\n" for n in range(2, 6)]
    (directory / "dev.tsv").write_text("".join(dev), encoding="utf-8")
    task["dev"] = [{"path": str(directory / "dev.tsv")}]
    corpus = {"sources": [{"path": str(directory / "text.txt")}]}
    settings = load_settings({"preset": "smoke", "corpus": corpus, "tasks": {"corrector": task}})
    corpus, vocab, tokens = run_data_stages(settings, directory)
    return settings, directory, corpus, Tokenizer.load(vocab), tokens


def test_batch_labels_invert_synthetic_errors(cycle):
    settings, _, _, tokenizer, tokens = cycle
    task = settings.tasks["corrector"].model_copy(update={"mask_rate": 0, "error_rate": 0})
    batches, label_rates = CorrectorBatches(settings, task, tokenizer, tokens, []), []
    for batch in map(batches, range(40)):
        for ids, misplaced, insertion_labels in zip(
            batch["ids"], batch["misplaced"], batch["gaps"], strict=True
        ):
            input_tokens = [tokenizer.id_to_token[id_] for id_ in ids]
            for index in np.flatnonzero(misplaced == SWAPPED):
                input_tokens[index : index + 2] = input_tokens[index + 1], input_tokens[index]
            # A swap at the very end of a row may have lost its second half.
            retained = [index for index in range(len(ids) - 1) if misplaced[index] != EXTRA]
            assert "[MASK]" not in [input_tokens[index] for index in retained]
            for first, second in pairwise(retained):
                if input_tokens[first] in CYCLE and input_tokens[second] in CYCLE:
                    skips = (CYCLE.index(input_tokens[second]) - CYCLE.index(input_tokens[first])) % len(
                        CYCLE
                    ) != 1
                    assert skips == insertion_labels[first, 1] == insertion_labels[second, 0]
        label_rates.append(
            [(batch["misplaced"] == kind).mean() for kind in (EXTRA, SWAPPED)] + [batch["gaps"].mean()]
        )
    assert np.mean(label_rates, 0) == pytest.approx([0.09, 0.009, 0.04], rel=0.4)
    assert all(np.array_equal(values, batches(39)[name]) for name, values in batch.items())


def test_a_small_model_learns_to_insert_and_delete(cycle):
    settings, directory, corpus, tokenizer, tokens = cycle
    torch.manual_seed(0)
    encoder = Encoder(EncoderShape(tokenizer.size, 2, 64, 2, 128, "rotary"))
    save_bundle(Bundle("backbone", encoder, tokenizer, {}, {"window": 32}), directory / "backbone")
    train(settings, "corrector", directory / "backbone", directory / "trained", tokens)
    calibrate(settings, "corrector", directory / "trained/model", corpus, tokens, directory / "calibrated")
    corrector = Corrector.from_pretrained(directory / "calibrated")
    targets = [(CYCLE * 3)[start:][:10] + "。" for start in range(len(CYCLE))]
    missing, extra = [text[:4] + text[5:] for text in targets], [text[:5] + text[4:] for text in targets]
    for sources in (missing, extra, targets):
        assert sum(map(str.__eq__, corrector.correct(sources), targets)) > len(targets) / 2
    assert corrector.check(missing + extra) == [corrector.check(text) for text in missing + extra]
    assert corrector.correct("wifu") == "Wi-Fi"
    corrupted = CorrectorBatches(
        settings, settings.tasks["corrector"], tokenizer, tokens, []
    ).add_synthetic_errors(targets * 20)
    assert {-1, 0, 1} <= {len(text) - len(targets[0]) for text in corrupted}
    assert set("".join(corrupted)) <= {*CYCLE, "。"}


def test_a_source_with_a_small_share_has_fewer_held_out_sentences():
    documents = dict.fromkeys(["unstated", "large", "small"], ["我们明天去图书馆看书。"] * 600)
    for half in split_held_out_sentences(documents, [None, 0.05, 0.001]):
        assert list(map(len, half.values())) == [300, 300, 30]
