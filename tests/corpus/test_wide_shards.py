"""Token shards for a vocabulary that doesn't fit in 15 bits, as multilingual BERT's doesn't."""

import numpy as np
import pytest
import rjieba
import tokenizers
from corpus_samples import generate_sentences, write_file

from bertc.corpus.clean import clean_corpus
from bertc.corpus.shards import read_training_documents
from bertc.corpus.tokens import open_tokens, token_ids, write_tokens
from bertc.errors import UserError
from bertc.files import read_json
from bertc.settings import Corpus, Source
from bertc.text.tokenizer import Tokenizer

TEXTS = ["我们在图书馆看书。", *generate_sentences(60)]


def create_token_shards(size, directory):
    """Return a token directory for a vocabulary of `size`, in which the text's characters have the highest
    ids.
    """
    characters = sorted(set("".join(TEXTS)))
    tokens = ["[PAD]", "[MASK]", "[UNK]", *map(str, range(size - 3 - len(characters))), *characters]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(zip(tokens, range(size), strict=True))))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.save(str(directory / "tokenizer.json"))
    source = Source(path=write_file(directory / "a.txt", "\n".join(TEXTS)))
    clean_corpus(Corpus(sources=[source], exclude=[], shards=1), [], directory / "corpus", 1)
    write_tokens(directory / "corpus", directory, directory / "tokens", 1)
    return directory / "tokens"


@pytest.mark.parametrize(
    ("size", "width", "format_version"), [(32_768, 2, 1), (32_769, 4, 2), (70_000, 4, 2)]
)
def test_shard_dtype_and_format_depend_on_vocabulary_size(tmp_path, size, width, format_version):
    directory = create_token_shards(size, tmp_path)
    (shard,) = open_tokens(directory)[0].train
    assert (shard.tokens.itemsize, read_json(directory / "index.json")["format"]) == (width, format_version)
    ids, documents = token_ids(shard.tokens), list(read_training_documents(tmp_path / "corpus"))
    assert ids.max() == size - 1
    tokens = np.array(Tokenizer.load(tmp_path).id_to_token)[ids]
    assert ["".join(part) for part in np.split(tokens, shard.document_starts[1:])] == documents
    words = ["".join(part) for part in np.split(tokens, np.flatnonzero(shard.tokens >= 0)[1:])]
    assert "图书馆" in words and words == [word for document in documents for word in rjieba.cut(document)]

    shard.path.write_bytes(shard.path.read_bytes()[: len(ids) * width // 2])
    with pytest.raises(UserError, match="truncated"):
        open_tokens(directory)
