# KL loss (He et al., 2019). Voting and soft-NMS are flags of evaluate.
extends: faster_rcnn.yaml
model.head.box_loss: KLLoss
