# ResNet-50-FPN, 1x schedule, 16 images a step. The other files in this folder each change one thing in it.
trainer:
  max_epochs: 12
  precision: auto

data:
  train: coco2017:train
  val: coco2017:val
  batch_size: 16
  max_images_per_device: auto
  size: {short_side: 800, long_side: 1333, train_short_sides: [640, 672, 704, 736, 768, 800]}

model:
  backbone: {name: resnet50.tv_in1k, strides: [4, 8, 16, 32], fpn_channels: 256}
  rpn: {box_loss: SmoothL1Loss}
  head: {box_loss: SmoothL1Loss}
  optimization: {optimizer: sgd, lr: 0.02, weight_decay: 1e-4, warmup_steps: 1000, schedule: step}
