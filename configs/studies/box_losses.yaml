# Box losses on BCCD, each at its default weight. Corner smooth L1 is KL's control: its coder and beta, without a variance.
base: ../bccd/faster_rcnn.yaml
common: {trainer.max_epochs: 6, trainer.check_val_every_n_epoch: 3}
seeds: [0, 1, 2]
variants:
  smooth-L1: {}
  corner smooth-L1: {model.head.box_loss: {class_path: SmoothL1Loss, coder: corner, beta: 1.0}}
  IoU: {model.head.box_loss: IoULoss}
  GIoU: {model.head.box_loss: GIoULoss}
  KL: {model.head.box_loss: KLLoss}
  KL + voting: {from: KL, test: {voting: true}}
  KL + voting + soft-NMS: {from: KL, test: {voting: true, nms: gaussian}}
