# Every stage in under a minute, offline, on the small model-written files in tests/data.
# It shows that an installation works. Its models are of no use.
corpus:
  sources:
    - path: ${bertc}/tests/data/everyday.txt
      terms: &terms Model-written and model-labelled test data of bertc; Apache-2.0
    - {path: "${bertc}/tests/data/notices.jsonl", column: text, terms: *terms}
    - &tagged {path: "${bertc}/tests/data/tagged.txt", format: pfr, terms: *terms}
  exclude: [sighan15, pd1998]
  shards: 2

vocab:
  size: 1024

errors:
  strokes: {path: "${bertc}/tests/data/strokes.txt", terms: *terms}

backbone:
  layers: 1
  hidden: 32

pretrain:
  tokens: 10240
  length: 32
  rows: 8
  optimizer: muon
  rate: 4e-3
  weight_decay: 0.05
  cooldown: 0.6
  masking: character
  mask_rate: 0.3
  late_mask_rate: 0.1
  error_rate: 0.15
  scored: 0.6
  sentence_breaks: 0.3
  sound_embeddings: true

# The tests keep the default names, so that every target is the same as in a real run.
tasks:
  corrector:
    train: [{path: "${bertc}/tests/data/pairs_train.tsv", terms: *terms}]
    tests:
      sighan15: {path: "${bertc}/tests/data/pairs_test.tsv", name: smoke_pairs, terms: *terms}
    tokens: 5120
    length: 32
    rows: 8
    mask_rate: 0
    uneven_errors: true
    scored: 0.7
    sentence_breaks: 0.7
    pair_share: 0.25
    max_false_alarms: 0.02
    # Calibration would fail after so little training, so the threshold is fixed.
    threshold: 0.3
  tagger:
    train: [{<<: *tagged, lines: [0, -10]}]
    dev: [{<<: *tagged, lines: [-10, -6]}]
    tests:
      pd1998: {<<: *tagged, lines: [-6, null], name: smoke_tagged}
    epochs: 8
    length: 32
    rows: 4
    rate: 1e-2
    warmup: 0.05
    weight_decay: 0.05
    substitution: 0.2
    pos_weight: 30
    entity_weight: 1

run:
  compile: false
  threads: 1
