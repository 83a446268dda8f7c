# The variants of voc_from_start.yaml and two more heads, each on the trunk of voc_screen.yaml.
base: ../voc/small.yaml
trunk: {}
common:
  model.frozen: [backbone, rpn]
  trainer.max_epochs: 2
  data.batch_size: 16
  model.optimization: {lr: 5e-4, warmup_steps: 20}
seeds: [0, 1, 2]
variants:
  smooth-L1: {}
  KL: {model.head.box_loss: KLLoss}
  weak box loss: {model.head.box_loss.weight: 0.05}  # a known handicap
  cascade: {model.head: CascadeHead}
  IoU branch: {model.head: IoUBranchHead}
  double tower: {model.head.tower: {class_path: DoubleTower, depth: 1}}  # the paper has five blocks
