# A whole study in about a minute, with no download: for trying the commands, not for judging a loss.
base: ../instant.yaml
common: {trainer.max_epochs: 10, trainer.check_val_every_n_epoch: 2, data.val: "scenes:count=40,seed=1,size=96"}
seeds: [0, 1, 2]
variants:
  smooth-L1: {}
  GIoU: {model.head.box_loss: GIoULoss}
