# CIoU loss in the box head (Zheng et al., 2020).
extends: faster_rcnn.yaml
model.head.box_loss: CIoULoss
