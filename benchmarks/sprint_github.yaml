# The sprint on 213M characters from GitHub and packages alone, for a machine that can't reach the hub's data sets:
# python benchmarks/sprint.py benchmarks/sprint_github.yaml
corpus:
  sources:
    - {catalog: wikipedia_2019, shards: 32, share: 0.42}
    - {catalog: thucnews, shards: 16, share: 0.41}
    - {catalog: peoples_daily_1998_bracketed}
    - {catalog: msra_news, share: 0.03}
    # An encyclopedia and news have little everyday language, so these small sources are oversampled.
    - {catalog: exam_passages, share: 0.05}
    - {catalog: talks, share: 0.025}
    - {catalog: shopping_reviews, share: 0.03}

tasks:
  corrector:
    train:
      - {catalog: sighan13_train, share: 0.03}
      - {catalog: sighan14_train, share: 0.3}
      - {catalog: sighan15_train, share: 0.22}
      - {catalog: midu_final, share: 0.1}
      - {catalog: midu_extended, share: 0.035}
      - {catalog: midu_preliminary, share: 0.035}
      - {catalog: nlpcc2023, share: 0.05}
      - {catalog: cscd_ns_dev, share: 0.23}
    dev:
      - {catalog: sighan14_test}
      - {catalog: cctc, max_false_alarms: 0.05}
  tagger:
    train: [{catalog: peoples_daily_1998_bracketed, lines: [0, -3000]}]
    dev: [{catalog: peoples_daily_1998_bracketed, lines: [-3000, -2000]}]
    tests:
      pd1998: {catalog: peoples_daily_1998_bracketed, lines: [-2000, null]}
