# Squared error in the box head.
extends: faster_rcnn.yaml
model.head.box_loss: L2Loss
