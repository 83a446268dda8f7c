# VOC2007 in twenty minutes on two CPU cores: a small Faster R-CNN on frozen DINOv2 features, which are computed once.
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 100  # only at the end
  gradient_clip_val: 5.0

data:
  train: voc2007:train
  val: voc2007:val
  batch_size: 8
  val_batch_size: 16
  size: {short_side: 256, long_side: 352}
  augmentation: null

model:
  cache_features: true
  backbone: {name: vit_small_patch14_dinov2.lvd142m, strides: [16, 32], fpn_channels: 128, frozen_stride: 16}
  rpn:
    anchor_sizes: [[24, 48, 80], [128, 192, 272]]
    samples: 64
    train_candidates: 300
    train_proposals: 128
    test_candidates: 300
    test_proposals: 64
  head: {size: 5, hidden: [512, 512], samples: 48, positive_fraction: 0.33, canonical_side: 96, class_agnostic: true}
  postprocess: {score_threshold: 0.01}
  optimization: {optimizer: adamw, lr: 1e-3, weight_decay: 0.05, warmup_steps: 100, schedule: cosine}
