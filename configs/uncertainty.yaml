# The demo with KL loss, trained four times as long: enough to learn that a hidden edge is less certain.
extends: demo.yaml

trainer:
  max_epochs: 8
  check_val_every_n_epoch: 4

data:
  train: scenes:count=2400,seed=0,size=160

model:
  head: {box_loss: KLLoss}
