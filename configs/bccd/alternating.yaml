# Faster R-CNN in the paper's four steps: two separate networks, then one backbone that both parts are tuned on.
extends: faster_rcnn.yaml

trainer:
  max_epochs: 3

stages:
  - {name: rpn1, model: {head: null}}
  - {name: fast_rcnn1, model: {rpn: null}, data: {proposals: rpn1}}
  - {name: rpn2, model: {head: null, weights: [rpn1, fast_rcnn1], frozen: [backbone]}}
  - {name: fast_rcnn2, model: {weights: [fast_rcnn1, rpn2], frozen: [backbone, rpn]}}
