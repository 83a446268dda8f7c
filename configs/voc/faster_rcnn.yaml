# Faster R-CNN with VGG-16 (Ren et al., 2015) on VOC 07+12, trained jointly. Score it with evaluate --protocol voc07.
extends: fast_rcnn.yaml

trainer:
  max_steps: 70000

data:
  batch_size: 1
  proposals: null

model:
  rpn:
    anchor_sizes: [[128, 256, 512]]
    channels: 512
    ignore_cross_boundary: true
    train_candidates: 12000
    train_proposals: 2000
    test_candidates: 6000
    test_proposals: 300
    min_side: 16
  head: {samples: 128, background_floor: 0}
  optimization: {milestones: [0.714]}
