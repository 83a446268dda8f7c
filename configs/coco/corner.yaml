# The control for kl.yaml: its coder and its knee, without the variance.
extends: faster_rcnn.yaml
model.head.box_loss: {class_path: SmoothL1Loss, coder: corner, beta: 1.0}
