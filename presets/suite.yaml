# The tasks of `bertc evaluate --suite`, which replaces the backbone and repeats each task with several seeds.
# The training sets are small, so that a CPU suffices and the scores depend on pretraining.
corpus:
  sources: [{catalog: reviews}] # Only read if a backbone is pretrained.

backbone:
  start_from: google-bert/bert-base-chinese

tasks:
  sentiment:
    kind: classification
    train: [{catalog: chnsenticorp_train, lines: [0, 600]}]
    tests: {chnsenticorp: {catalog: chnsenticorp_test, lines: [0, 500]}}
    epochs: 2
    rows: 8
  pairs:
    kind: sentence_pairs
    train: [{catalog: afqmc_dev, lines: [0, 2000]}]
    tests: {afqmc: {catalog: afqmc_dev, lines: [-1000, null]}}
    epochs: 2
  entities:
    kind: tagger
    train: [{catalog: resume_train, lines: [0, null, 8]}]
    tests: {resume: {catalog: resume_test}}
    epochs: 5
    length: 64
    rows: 8
  questions:
    kind: questions
    train: [{catalog: cmrc2018_trial, lines: [0, 100]}]
    tests: {cmrc2018: {catalog: cmrc2018_dev, lines: [0, null, 16]}}
    epochs: 1
    length: 192
    rows: 4
    other_windows: 0.3

run:
  compile: false # Compiling takes longer than these trainings.
