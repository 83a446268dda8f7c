# Fast R-CNN for two CPU cores: selective search, and RoIPool on one shared map.
extends: faster_rcnn.yaml

trainer:
  max_epochs: 6
  check_val_every_n_epoch: 6

data:
  proposals: {max_proposals: 1000}

model:
  backbone: {strides: [16], fpn_channels: null}
  rpn: null
  head: {features: pool, size: 5, samples: 64}
  postprocess: {nms_iou: 0.3}
