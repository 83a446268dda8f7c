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

Exit status: 0 finished, 2 an error, 75 stopped by a signal and ready to resume.
"""

import sys
from collections.abc import Sequence

from detlight.command import command_parser, run
from detlight.config.files import find_config, read_config, to_yaml
from detlight.runs import signals


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser("fit", __doc__, usage="%(prog)s --config FILE [--KEY VALUE ...]", allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[], metavar="FILE", help="later files win")
    parser.add_argument("--print_config", action="store_true", help="print every key with its value, and stop")
    arguments, flags = parser.parse_known_args(argv)
    config = read_config(arguments.config, flags)
    files = [find_config(file) for file in arguments.config]
    sys.path += [str(file.parent) for file in files]  # a loss of the user's own may lie beside the config

    with signals.handled():
        from detlight.training.experiment import run_experiment
        from detlight.training.stages import resolve

        if arguments.print_config:
            print(to_yaml(resolve(config, check_paths=False)), end="")
            return 0
        return run_experiment(config, name=files[-1].stem if files else "run")


if __name__ == "__main__":
    run(main)
