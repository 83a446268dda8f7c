"""Train a detector.

Any key of a config is also a flag, and flags win over files:

  python -m detlight.fit --config configs/instant.yaml
  python -m detlight.fit --config configs/bccd/faster_rcnn.yaml --model.head.box_loss GIoULoss

The keys used most (--print_config lists them all):

  --run_dir DIR             where results go; give the same one again to resume (default: a new folder in runs/)
  --data.train DATA         a COCO JSON file, a VOC split file or a folder of VOC XML files; or '[DATA, DATA]'
  --data.val DATA           what the detector is scored on
  --data.images DIR         the images, if they are not where the layout keeps them
  --data.batch_size N       images in one optimiser step, over all devices
  --data.num_workers N      loader processes for each device
  --model.weights FILE      a checkpoint to fine-tune
  --model.optimization.lr X
  --seed_everything N
  --trainer.max_epochs N    and --trainer.devices, --trainer.precision and Lightning's other options

Exit status: 0 finished, 2 an error, 75 stopped by a signal or by trainer.max_time and ready to resume,
130 stopped from W&B.
"""

import sys
from collections.abc import Sequence

from detlight.command import command_parser, run
from detlight.config.files import find_config, read_layers, to_yaml
from detlight.runs import signals


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("fit", __doc__, usage="%(prog)s --config FILE [--KEY VALUE ...]", allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[], metavar="FILE", help="later files win")
    parser.add_argument("--print_config", action="store_true", help="print every key with its value, and stop")
    arguments, flags = parser.parse_known_args(argv)
    layers = read_layers(arguments.config, flags)
    files = [find_config(file) for file in arguments.config]
    sys.path += [str(file.parent) for file in files]  # a class of the user's own may lie beside the config

    with signals.handled():
        from detlight.data.recipes import without_foreign_validation
        from detlight.training import experiment, fits, ranks, stages

        if arguments.print_config:
            resolved = fits.resolve(without_foreign_validation(layers), check_paths=False)
            print(to_yaml(stages.join_stages({name: each.config for name, each in resolved.items()})), end="")
            return 0
        with ranks.leaving_at_once():
            try:
                experiment.carry_out(*experiment.plan(layers, files[-1].stem if files else "run"))
            except signals.Stopped as stop:
                return ranks.exit_status(stop.status)
            except ranks.SharedError:
                if ranks.rank() == 0:
                    raise
                return ranks.exit_status(2)
    return 0


if __name__ == "__main__":
    run(main)
