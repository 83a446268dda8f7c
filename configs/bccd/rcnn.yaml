# R-CNN for two CPU cores: 64-pixel crops of 500 proposals an image, then SVMs, then ridge regression.
extends: fast_rcnn.yaml

trainer:
  max_epochs: 3

data:
  proposals: {max_proposals: 500}

model:
  head: {features: warp, size: 4, regressor: ridge, samples: 32, positive_fraction: 0.25}

stages:
  - {name: finetune}
  - {name: svm, solver: svm, model: {weights: finetune, head: {classifier: svm}}}
  - {name: ridge, solver: ridge, model: {weights: svm, head: {classifier: svm}}}
