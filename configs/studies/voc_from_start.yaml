# The check on a study from a trunk: the same variants, each trained from the start. voc_from_trunk.yaml is the other half.
base: ../voc/small.yaml
seeds: [0, 1, 2]
variants:
  smooth-L1: {}
  GIoU: {model.head.box_loss: GIoULoss}
  KL: {model.head.box_loss: KLLoss}
  weak box loss: {model.head.box_loss.weight: 0.05}  # a known handicap
  cascade: {model.head: CascadeHead}
  IoU branch: {model.head: IoUBranchHead}
  double tower: {model.head.tower: {class_path: DoubleTower, depth: 1}}  # the paper has five blocks
