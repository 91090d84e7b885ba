# The published BERTc-165M: its architecture, corpus and recipes. Days on one GPU, and hundreds of GB of disk.
# docs/pretraining.md says what has been run, and where this departs from the original.
corpus:
  sources:
    # The Chinese sources divide, by size, the 0.6 that the English ones leave.
    - {catalog: skypile, max_files: 21}
    - {catalog: cci3_hq, max_files: 5}
    - {catalog: fineweb_edu_chinese, max_files: 500}
    - {catalog: wikipedia_zh}
    - {catalog: peoples_daily}
    - {catalog: wikipedia_en, share: 0.38}
    - {catalog: cnn_dailymail, share: 0.02}
  exclude: [sighan15, pd1998]
  shards: 64
  min_characters: 30
  max_characters: 50000

vocab:
  size: 12536

# 164,643,841 parameters.
backbone:
  layers: 12
  hidden: 1024
  heads: 16
  geglu: 2752
  positions: sinusoidal

errors:
  strokes: {catalog: stroke_orders}

pretrain:
  tokens: 17380147200 # 8,500 steps, with the smaller batches of batch_ramp
  length: 512
  rows: 4096
  batch_ramp: 0.05
  optimizer: stable_adamw
  betas: [0.9, 0.95]
  eps: 1e-6
  weight_decay: 0.01
  clip: 0.5
  rate: 8e-4
  warmup: 0.06
  schedule: damped_cosine
  cooldown: 0.6 # No effect with this schedule, but part of the result key.
  final_rate_share: 0.1
  masking: word
  mask_rate: 0.15
  error_rate: 0
  scored: 0

tasks:
  corrector:
    train:
      - {catalog: wang271k}
      - catalog: sighan13_train
        terms: &sighan_terms SIGHAN bake-off organisers, by way of CTCDataset; academic research only
      - {catalog: sighan14_train, terms: *sighan_terms}
      - {catalog: sighan15_train, terms: *sighan_terms}
    tests:
      sighan15: {catalog: sighan15}
    epochs: 5
    batch_sentences: 64
    length: 128
    optimizer: adamw
    betas: [0.9, 0.999]
    weight_decay: 0.01
    rate: 5e-5
    warmup: 0.1
    cooldown: 1
    clip: 1
    # Real pairs only, with every character in the loss.
    pair_share: 1
    clean_pair_share: 0
    mask_rate: 0
    error_rate: 0
    scored: 1
    detection_weight: 0.3
    unrelated_penalty: 0
    threshold: 0.7
    # The settings above override these three, which are part of the result keys.
    rows: 48
    uneven_errors: true
    max_false_alarms: 0.02
  tagger:
    train:
      - {catalog: peoples_daily_1998_half_year, member: "199801/19980[1-4].txt"}
      - {catalog: peoples_daily_1998_half_year, member: 199801/199805.txt, lines: [0, -1000]}
    dev: [{catalog: peoples_daily_1998_half_year, member: 199801/199805.txt, lines: [-1000, null]}]
    tests:
      pd1998: {catalog: peoples_daily_1998_half_year, member: 199801/199806.txt, published_protocol: true}
    epochs: 5
    batch_sentences: 64
    length: 256
    optimizer: adamw
    betas: [0.9, 0.999]
    weight_decay: 0.01
    rate: 2e-5
    head_rate: 5e-4
    warmup: 0.1
    cooldown: 1
    clip: 1
    fgm: 1
    pos_weight: 2
    entity_weight: 0.5
    dropout: 0.1
