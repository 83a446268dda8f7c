# Labels for rotated training images, on generated scenes, whose outlines give the truth at any test angle.
base: ../demo.yaml
common: {trainer.max_epochs: 3, trainer.check_val_every_n_epoch: 1}
seeds: [0, 1, 2]
test_angles: [0, 10, 20, 30]
variants:
  no rotation: {}
  largest box: {data.augmentation.rotation: {labels: largest}}
  ellipse: {data.augmentation.rotation: {labels: ellipse}}
  ellipse + uncertainty:
    data.augmentation.rotation: {labels: ellipse}
    model.head.box_loss: RotationUncertaintyLoss
  ellipse + uncertainty at 45:
    data.augmentation.rotation: {labels: ellipse}
    model.head.box_loss: {class_path: RotationUncertaintyLoss, delta: 45}
  true outline: {data.augmentation.rotation: {labels: outline}}
