# Fast R-CNN with VGG-16 (Girshick, 2015) on VOC 07+12. Score it with evaluate --protocol voc07.
trainer:
  max_steps: 60000
  precision: auto

data:
  train: [voc2007:trainval, voc2012:trainval]
  val: voc2007:test
  batch_size: 2
  size: {short_side: 600, long_side: 1000}
  proposals:
    long_side: 500
    scales: [50, 100]
    strategies: [color+texture+size+fill, texture+size+fill]
    min_segment: 50
    min_side: 16

model:
  backbone: {name: vgg16.tv_in1k, strides: [16], fpn_channels: null, frozen_stride: 2}  # trained from conv3_1
  rpn: null
  head:
    features: pool
    hidden: [4096, 4096]
    dropout: 0.5
    pretrained: true
    box_loss: {class_path: SmoothL1Loss, beta: 1.0}
    samples: 64
    background_floor: 0.1
  postprocess: {nms_iou: 0.3}
  optimization: {optimizer: sgd, lr: 1e-3, weight_decay: 5e-4, schedule: step, milestones: [0.667]}
