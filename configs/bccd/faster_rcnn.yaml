# Faster R-CNN for a few hundred photos and two CPU cores: three stages of ResNet-18, a narrow pyramid, few RoIs.
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
  gradient_clip_val: 5.0

data:
  train: bccd:train
  val: bccd:val
  batch_size: 2
  size: {short_side: 288, long_side: 480}
  augmentation: {horizontal_flip: 0.5, vertical_flip: 0.5}

model:
  backbone: {name: resnet18.tv_in1k, strides: [8, 16], fpn_channels: 64}
  rpn:
    anchor_sizes: [[24, 40], [64, 112]]
    samples: 128
    train_candidates: 600
    train_proposals: 300
    test_candidates: 600
    test_proposals: 200
  head: {hidden: [256, 256], samples: 128, positive_fraction: 0.5, canonical_side: 96}
  postprocess: {score_threshold: 0.01}
  optimization:
    optimizer: adamw
    lr: 1e-3
    backbone_lr_factor: 0.2
    weight_decay: 0.05
    warmup_steps: 50
    schedule: cosine
