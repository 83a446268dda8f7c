# Plain L1 in both stages, as in Detectron2 and mmdetection.
extends: faster_rcnn.yaml
model.rpn.box_loss: L1Loss
model.head.box_loss: L1Loss
