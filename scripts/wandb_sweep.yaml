# A W&B sweep over the learning rate and the weight of a loss: wandb sweep scripts/wandb_sweep.yaml
method: bayes
metric: {name: val/AP, goal: maximize}
parameters:
  model.optimization.lr: {distribution: log_uniform_values, min: 0.0005, max: 0.005}
  model.head.box_loss.weight: {values: [2, 5, 10]}
command: ["${env}", python, -m, detlight.fit, --config, configs/demo.yaml, --model.head.box_loss, GIoULoss, "${args}"]
