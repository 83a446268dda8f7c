# GIoU loss in the box head (Rezatofighi et al., 2019).
extends: faster_rcnn.yaml
model.head.box_loss: GIoULoss
