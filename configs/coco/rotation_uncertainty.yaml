# Ellipse labels, trusted only as far as their angle allows (Kalra et al., 2021).
extends: rotation.yaml
model.head.box_loss: {class_path: RotationUncertaintyLoss, delta: 10}
