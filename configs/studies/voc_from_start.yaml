# The check on a study from a trunk: the neck, the RPN and the head are trained from the start, on half the schedule.
# voc_from_trunk.yaml has the same variants.
base: ../voc/small.yaml
common: {trainer.max_epochs: 3}
seeds: [0, 1, 2]
variants:
  smooth-L1: {}
  KL: {model.head.box_loss: KLLoss}
  weak box loss: {model.head.box_loss.weight: 0.05}  # a known handicap
  cascade: {model.head: CascadeHead}
