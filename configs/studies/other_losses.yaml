# The losses that box_losses.yaml leaves out, on half its schedule.
base: ../bccd/faster_rcnn.yaml
common: {trainer.max_epochs: 3}
seeds: [0, 1, 2]
variants:
  L1: {model.head.box_loss: L1Loss}
  L2: {model.head.box_loss: L2Loss}
  DIoU: {model.head.box_loss: DIoULoss}
  CIoU: {model.head.box_loss: CIoULoss}
  L1 + GIoU: {model.head.box_loss: {class_path: SumLoss, losses: [L1Loss, GIoULoss]}}
  rotation uncertainty: {model.head.box_loss: RotationUncertaintyLoss, data.augmentation.rotation: {labels: ellipse}}
  GIoU in the RPN: {model.rpn.box_loss: GIoULoss}
  KL in the RPN: {model.rpn.box_loss: KLLoss}
