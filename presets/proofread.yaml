# A general proofreader in about 40 minutes on a CPU: `adapt`, with public pairs from native writers and learners.
# The pairs are for academic research only, and so is the model. docs/performance.md has its scores.
preset: adapt

corpus:
  # News only, because the model would learn the spelling errors in reviews as correct text.
  sources: [{catalog: peoples_daily_1998}]
  exclude: [sighan15, ecspell_law]

tasks:
  tagger: null # Removes the tagger of `adapt`.
  corrector:
    train:
      - {catalog: midu_final}
      - {catalog: midu_extended}
      - {catalog: midu_preliminary}
      - {catalog: nlpcc2023}
      - {catalog: cscd_ns_dev}
      # SIGHAN's checksums and terms are stated here because they are part of this preset's result keys.
      - catalog: sighan13_train
        sha256: 2f49a602919dad8ce6f8c1f81c1a4f9d77ed8d54f6f36fdd453d7efb4fcc121c
        terms: &sighan_terms SIGHAN bake-off organisers, by way of CTCDataset; academic research only
      - catalog: sighan14_train
        sha256: 5afe83c24821a4bcece7693b6cf6572c5a3a01775cb3884cf3c9d91899b1266f
        terms: *sighan_terms
      - catalog: sighan15_train
        sha256: a117287c4b9a497f8413bfa71f9c41d025f0194659196c8f85655cdce3108c32
        terms: *sighan_terms
    dev:
      - {catalog: cctc}
      # A reranker that is fitted to native articles alone underrates edits in sentences with several errors.
      - catalog: sighan14_test
        sha256: b5e54536ea33ad4d34a39ef5feb05f7ac32e1d3f1edcab5f24ff0757517fa5b3
        terms: *sighan_terms
        max_false_alarms: 1 # The cap applies to native writers' text only.
    tests:
      ecspell_law: {catalog: ecspell_law}
    tokens: 450e3
    rows: 12
    rate: 1e-4
    # A quarter faster than training every block.
    freeze: 4
    max_dev_false_alarms: 0.05
