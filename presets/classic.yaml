# The original BERT recipe at a small size, on news and reviews: transformers' own model, with learned positions
# and segment embeddings, trained on masked tokens and next-sentence prediction.
# results/backbone.held_out.json has both accuracies.
corpus:
  sources:
    - {catalog: peoples_daily_1998}
    - {catalog: reviews}
    - {catalog: msra_news}
  exclude: [sighan15, pd1998, msra]

backbone:
  layers: 2
  hidden: 128
  positions: learned

errors:
  strokes: {catalog: stroke_orders}

pretrain:
  tokens: 12e6
  length: 32
  rows: 96
  optimizer: muon
  rate: 2e-3
  weight_decay: 0.05
  cooldown: 0.6
  next_sentence: true
  masking: character
  mask_rate: 0.15
  error_rate: 0
  scored: 0

tasks:
  corrector:
    tests:
      sighan15: {catalog: sighan15}
    tokens: 4e6
    length: 64
    rows: 48
    mask_rate: 0
    error_rate: 0.05
    uneven_errors: true
    scored: 0.7
    sentence_breaks: 0.7
    second_look: words
    # The false positive rate is about twice this on text from another domain.
    max_false_alarms: 0.02
  tagger:
    train:
      - {catalog: peoples_daily_1998, lines: [0, -3000], share: 0.725}
      # That copy of PD-1998 doesn't bracket names of several words, so the entity labels come from MSRA.
      - {catalog: msra_news, rename: &entity_types {PER: Nh, LOC: Ns, ORG: Ni}}
    dev: [{catalog: peoples_daily_1998, lines: [-3000, -2000]}]
    tests:
      pd1998: {catalog: peoples_daily_1998, lines: [-2000, null]}
      msra: {catalog: msra_test, rename: *entity_types}
    epochs: 1
    substitution: 0.2
    warmup: 0.05
    weight_decay: 0.05
    pos_weight: 30
    entity_weight: 1
