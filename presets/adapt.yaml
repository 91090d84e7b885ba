# No pretraining budget: fine-tune a model from the hub. A CPU is enough. docs/training.md walks through it.
corpus:
  # News and reviews only, because BERT's pretraining covers general text.
  sources:
    - {catalog: peoples_daily_1998}
    - {catalog: reviews}
    - {catalog: msra_news}
  exclude: [sighan15, pd1998, msra]

backbone:
  start_from: google-bert/bert-base-chinese

errors:
  strokes: {catalog: stroke_orders}

tasks:
  corrector:
    tests:
      sighan15: {catalog: sighan15}
    tokens: 600e3
    length: 128
    rows: 8
    # A higher learning rate degrades BERT's masked language model, which the reranker uses.
    rate: 5e-5
    head_rate: 2e-3
    warmup: 0.05
    freeze: 0
    mask_rate: 0.05
    error_rate: 0.025
    missing_rate: 0.025
    extra_rate: 0.02
    scored: 0.3
    sentence_breaks: 0.7
    pair_share: 0.625
    clean_pair_share: 0.1
    # BERT models context, but not phonetic or visual similarity.
    confusion_prior: true
    unrelated_penalty: 0
    second_look: true
    max_false_alarms: 0.05
  tagger:
    train:
      - {catalog: peoples_daily_1998, lines: [0, -3000], share: 0.725}
      # That copy of PD-1998 doesn't bracket names of several words, so the entity labels come from MSRA.
      - {catalog: msra_news, rename: &entity_types {PER: Nh, LOC: Ns, ORG: Ni}}
    dev: [{catalog: peoples_daily_1998, lines: [-3000, -2000]}]
    tests:
      pd1998: {catalog: peoples_daily_1998, lines: [-2000, null]}
      msra: {catalog: msra_test, rename: *entity_types}
    epochs: 0.04
    rows: 8
    rate: 1e-4
    head_rate: 3e-3
    warmup: 0.05
    weight_decay: 0.05
    pos_weight: 30
    entity_weight: 1
