# For your own photos: fit --config configs/auto.yaml --data.train DATA. Each `auto` is chosen from the data and the machine.
trainer:
  max_epochs: auto
  precision: auto
  check_val_every_n_epoch: 10
  gradient_clip_val: 5.0

data:
  val: auto
  batch_size: auto
  size: auto
  augmentation:
    vertical_flip: auto
    scale_jitter: {range: [0.7, 1.4], canvas: auto}
    color_jitter: {}
    plain_share: auto

model:
  backbone: {name: auto, strides: auto, frozen_stride: auto, fpn_channels: auto}
  rpn: {anchor_sizes: auto, aspect_ratios: auto, train_candidates: auto, train_proposals: auto, samples: 128}
  head: {hidden: [256, 256], samples: auto, positive_fraction: 0.5, canonical_side: auto, box_loss: KLLoss, class_agnostic: true}
  postprocess: {score_threshold: 0.01, voting: true, nms: gaussian}
  optimization: {optimizer: adamw, lr: 1e-3, backbone_lr_factor: 0.3, weight_decay: 0.05, warmup_steps: 50, schedule: cosine, ema_decay: 0.99}
