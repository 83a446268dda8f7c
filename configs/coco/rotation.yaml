# Rotation with ellipse labels (Kalra et al., 2021).
extends: faster_rcnn.yaml
data.augmentation.rotation: {sigma: 15, labels: ellipse}
