# Every part of a run in seconds, with no download: for trying a change, not for a good detector.
trainer:
  max_epochs: 4
  log_every_n_steps: 4

data:
  train: scenes:count=48,seed=0,size=96
  val: scenes:count=15,seed=1,size=96
  batch_size: 4
  size: {short_side: 96, long_side: 96}

model:
  backbone: {name: test_resnet, pretrained: false, strides: [8, 16], fpn_channels: 32}
  rpn:
    anchor_sizes: [[20], [40]]
    samples: 64
    train_candidates: 200
    train_proposals: 64
    test_candidates: 100
    test_proposals: 32
  head: {size: 4, hidden: [64], samples: 32, canonical_side: 48}
  optimization: {optimizer: adamw, lr: 3e-3, warmup_steps: 5, schedule: cosine}
