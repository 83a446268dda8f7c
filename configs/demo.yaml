# The README's first run: a small Faster R-CNN learns generated scenes from scratch, with no download.
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 2

data:
  train: scenes:count=1200,seed=0,size=160
  val: scenes:count=200,seed=1,size=160
  batch_size: 8
  size: {short_side: 160, long_side: 160}
  augmentation: {horizontal_flip: 0.5, vertical_flip: 0.5}

model:
  backbone: {name: resnet10t, pretrained: false, strides: [8, 16], fpn_channels: 64}
  rpn:
    anchor_sizes: [[32], [56]]
    samples: 64
    train_candidates: 200
    train_proposals: 100
    test_candidates: 200
    test_proposals: 50
  head: {size: 5, hidden: [256, 256], samples: 32, positive_fraction: 0.5, canonical_side: 64}
  optimization: {optimizer: adamw, lr: 2e-3, weight_decay: 0.05, warmup_steps: 50, schedule: cosine}
