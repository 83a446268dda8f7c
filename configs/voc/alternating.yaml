# Faster R-CNN with VGG-16, in the paper's four steps (Ren et al., 2015).
extends: faster_rcnn.yaml

model:
  head: {samples: 64}
  optimization: {milestones: [0.75]}

stages:
  - name: rpn1
    trainer: {max_steps: 80000}
    model: {head: null}
  - name: fast_rcnn1
    trainer: {max_steps: 40000}
    data: {batch_size: 2, proposals: rpn1}
    model: {rpn: null}
  - name: rpn2
    trainer: {max_steps: 80000}
    model: {head: null, weights: [rpn1, fast_rcnn1], frozen: [backbone]}
  - name: fast_rcnn2
    trainer: {max_steps: 40000}
    data: {batch_size: 2}
    model: {weights: [fast_rcnn1, rpn2], frozen: [backbone, rpn]}
