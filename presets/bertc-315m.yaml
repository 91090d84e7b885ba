# The published BERTc-315M: twice the layers of BERTc-165M,
# and more epochs at a lower learning rate for the corrector.
preset: bertc-165m

# 316,449,793 parameters.
backbone:
  layers: 24

tasks:
  corrector:
    epochs: 10
    batch_sentences: 32
    rate: 3e-5
