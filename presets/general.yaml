# A corrector from random weights on a CPU, with the counts of a large public corpus and public pairs.
# The pairs are for academic research only, and so is the model. docs/performance.md has its scores.
corpus:
  # Every source is counted whole. `share` selects the small sample that the encoder reads.
  sources:
    - {catalog: peoples_daily_five_years, shards: 16, share: 0.3}
    - {catalog: wikipedia_2019, shards: 16, share: 0.05}
    - {catalog: thucnews, shards: 16, share: 0.15}
    - {catalog: fiction, share: 0.15}
    - {catalog: headlines, share: 0.05}
    - {catalog: exam_passages, share: 0.15}
    - {catalog: talks, share: 0.1}
    - {catalog: shopping_reviews, share: 0.05}
  exclude: [corrector]

vocab:
  size: 6144

ngrams:
  megabytes: 256

errors:
  usual: 0.03
  strokes: {catalog: stroke_orders}

backbone:
  layers: 3
  hidden: 192

pretrain:
  tokens: 9e6
  length: 32
  rows: 96
  optimizer: muon
  candidates: 1536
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

tasks:
  corrector:
    train:
      - {catalog: sighan13_train, share: 0.02}
      - {catalog: sighan14_train, share: 0.28}
      - {catalog: sighan15_train, share: 0.2}
      - {catalog: midu_final, share: 0.12}
      - {catalog: midu_extended, share: 0.04}
      - {catalog: midu_preliminary, share: 0.04}
      - {catalog: nlpcc2023, share: 0.05}
      - {catalog: cscd_ns_dev, share: 0.25}
    dev:
      - {catalog: cctc}
      - {catalog: sighan14_test, max_false_alarms: 1} # The cap applies to native writers' text only.
    tests:
      sighan15: {catalog: sighan15}
      ecspell_law: {catalog: ecspell_law}
    tokens: 3.5e6
    length: 64
    rows: 48
    mask_rate: 0
    error_rate: 0.04
    uneven_errors: true
    scored: 0.7
    sentence_breaks: 0.7
    pair_share: 0.4
    clean_pair_share: 0.2
    second_look: words
    ngrams: true
    max_dev_false_alarms: 0.05
