# Labels for rotated training images, on aerial photos with real outlines. Give NWPU VHR-10 as --data.train and --data.val.
base: ../bccd/faster_rcnn.yaml
trunk:
  trainer: {max_epochs: 5, check_val_every_n_epoch: 100}
  model.rpn.anchor_sizes: [[16, 28], [48, 88]]
common:
  data.size: {short_side: 384, long_side: 576}
  model.rpn.anchor_sizes: [[16, 28], [48, 88]]
  model.backbone.frozen_stride: 16
  model.optimization.warmup_steps: 20
  trainer: {max_epochs: 2, check_val_every_n_epoch: 100}
seeds: [0, 1]
test_angles: [0, 30]
variants:
  ellipse: {data.augmentation.rotation: {labels: ellipse}}
  ellipse + uncertainty:
    data.augmentation.rotation: {labels: ellipse}
    model.head.box_loss: RotationUncertaintyLoss
  ellipse + uncertainty, renormalized:
    data.augmentation.rotation: {labels: ellipse}
    model.head.box_loss: {class_path: RotationUncertaintyLoss, renormalize: true}
  true outline: {data.augmentation.rotation: {labels: outline}}
  no rotation: {}
