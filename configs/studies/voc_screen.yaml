# Four box losses on VOC2007, to a quarter of an AP point: one trunk, and then a box head for each loss and seed.
base: ../voc/small.yaml
trunk: {}
common:
  model.frozen: [backbone, rpn]
  trainer.max_epochs: 2
  data.batch_size: 16
  model.optimization: {lr: 5e-4, warmup_steps: 20}
seeds: [0, 1, 2, 3, 4]
variants:
  smooth-L1: {}
  IoU: {model.head.box_loss: IoULoss}
  GIoU: {model.head.box_loss: GIoULoss}
  KL: {model.head.box_loss: KLLoss}
