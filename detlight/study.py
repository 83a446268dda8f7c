"""Train every variant with every seed, then compare them.

  python -m detlight.study --config configs/studies/instant.yaml
  python -m detlight.study --config my_study.yaml --run_dir runs/mine --seeds '[0, 1]' --data.train train.json

The same command again skips what is done and resumes what was cut short. Further flags:

  --run_dir DIR             the study's folder (default: runs/study-NAME, after the file)
  --seeds '[0, 1]'          and --test_angles, in place of the file's
  --KEY VALUE               any key of fit, for every run; a variant's own keys still win

Exit status: 0 finished, 1 some run failed, 2 an error, 75 stopped by a signal and ready to resume.
"""

import sys
from collections.abc import Sequence

from filelock import FileLock

from detlight.command import command_parser, run
from detlight.errors import UserError
from detlight.runs import signals
from detlight.runs.folder import LOCK
from detlight.studies.launch import gpu_shares, run_tasks, survey
from detlight.studies.plan import read_manifest, read_study


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser(
        "study", __doc__, usage="%(prog)s --config FILE [--jobs N] [--KEY VALUE ...]", allow_abbrev=False
    )
    parser.add_argument("-c", "--config", required=True, metavar="FILE", help="the study; see docs/comparing.md")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (default: one for each GPU, or 1)")
    parser.add_argument("--list", action="store_true", help="check the study, list its numbered tasks, and stop")
    parser.add_argument("--task", type=int, metavar="N", help="do only this task, as one job of a SLURM array")
    arguments, flags = parser.parse_known_args(argv)
    study = read_study(arguments.config, flags)
    tasks = study.tasks()
    if arguments.jobs is not None and arguments.jobs < 1:
        raise UserError(f"--jobs must be at least 1, not {arguments.jobs}")
    if arguments.task not in (None, *range(len(tasks))):
        raise UserError(f"--task {arguments.task}: this study's tasks are 0 to {len(tasks) - 1}")

    with signals.handled():
        study.guard()
        found = survey(study)
        if arguments.list:
            for number, task in enumerate(found.tasks):
                print(f"{number:3}  {'done ' if task.done else 'to do'}  {task}")
            return 0
        with FileLock(study.folder / LOCK):
            if read_manifest(study.folder).get("auto", found.auto) != found.auto:  # another job of an array was first
                found = survey(study)
            study.write_manifest(found)
        left = [task for number, task in enumerate(found.tasks) if not task.done and arguments.task in (None, number)]
        print(
            f"{sum(task.done for task in found.tasks)} of {len(tasks)} runs are done already in {study.folder}",
            flush=True,
        )
        outcome = run_tasks(study, left, gpu_shares(found, arguments.jobs))
        if outcome.stopped:
            print("Stopped. To go on, run the same command again.")
            return outcome.stopped
        from detlight.studies.reporting import compare_study

        try:
            if arguments.task is None or all(task.done for task in survey(study).tasks):  # an array's last job
                print()
                compare_study(study.folder)
        except UserError as error:
            if not outcome.failures:
                raise
            print(f"There is no comparison: {error}")
        for failure in outcome.failures:  # once more, where they are seen
            print(f"error: {failure}", file=sys.stderr)
        return 1 if outcome.failures else 0


if __name__ == "__main__":
    run(main)
