# R-CNN with VGG-16 (Girshick et al., 2014) on VOC 2007. Score it with evaluate --protocol voc07.
extends: fast_rcnn.yaml

trainer:
  max_steps: 70000
  check_val_every_n_epoch: 100  # only at the end: each image is 2,000 passes through the backbone

data:
  train: voc2007:trainval
  val_batch_size: 1

model:
  backbone: {strides: [32]}  # 224-pixel crops give pool5's 7x7 map
  head: {features: warp, regressor: ridge, background_floor: 0}
  optimization: {milestones: [0.286, 0.571, 0.857]}

stages:
  - {name: finetune}
  - {name: svm, solver: svm, model: {weights: finetune, head: {classifier: svm}}}
  - {name: ridge, solver: ridge, model: {weights: svm, head: {classifier: svm}}}
