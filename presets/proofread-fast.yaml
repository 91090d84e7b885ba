# `proofread` with n-gram counts that select what the encoder reads. It predicts about twice as fast,
# and misses more errors, most of all in specialised text. docs/performance.md has its scores.
preset: proofread

corpus:
  # Every source is counted. The encoder trains on edited news, because other text has more errors.
  sources:
    - {catalog: peoples_daily_1998}
    - {catalog: thucnews, shards: 8, share: 0.001}
    - {catalog: fiction, share: 0.001}
    - {catalog: headlines, share: 0.001}
    - {catalog: exam_passages, share: 0.001}
    - {catalog: talks, share: 0.001}
    - {catalog: shopping_reviews, share: 0.001}
  exclude: [corrector]

ngrams:
  megabytes: 96

tasks:
  corrector:
    tokens: 400e3
    ngrams: true
    screening: -3
