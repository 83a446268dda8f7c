"""Train every variant with every seed, then compare them.

  python -m detlight.study --config configs/studies/instant.yaml
  python -m detlight.study --config my_study.yaml --run_dir runs/mine --seeds '[0, 1]' --data.train train.json

The same command again skips what is done and resumes what was cut short. Further flags:

  --run_dir DIR             the study's folder (default: runs/study-NAME, after the file)
  --seeds '[0, 1]'          and --test_angles, --folds, --margin, --metrics, in place of the file's
  --trunk FILE              a checkpoint in place of the file's trunk; --trunk.KEY VALUE changes a key of it
  --KEY VALUE               any key of fit, for every run; a variant's own keys still win

Exit status: 0 finished, 1 some run failed, 2 an error, 75 stopped by a signal and ready to resume.
"""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from filelock import FileLock

from detlight.command import command_parser, run
from detlight.errors import UserError
from detlight.runs import signals
from detlight.runs.folder import LOCK
from detlight.studies.launch import Outcome, call, gpu_shares, run_tasks
from detlight.studies.plan import Study, Survey, read_manifest, read_study
from detlight.studies.trunk import NAME as TRUNK


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser(
        "study", __doc__, usage="%(prog)s --config FILE [--jobs N] [--KEY VALUE ...]", allow_abbrev=False
    )
    parser.add_argument("-c", "--config", required=True, metavar="FILE", help="the study; see docs/comparing.md")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (default: one for each GPU)")
    parser.add_argument("--list", action="store_true", help="try each variant for a step, and list the tasks and times")
    parser.add_argument(
        "--task", metavar="N", help="do only this task, as one job of a SLURM array; or only the `trunk`"
    )
    arguments, flags = parser.parse_known_args(argv)
    study = read_study(arguments.config, flags)
    tasks = study.tasks()
    if arguments.jobs is not None and arguments.jobs < 1:
        raise UserError(f"--jobs must be at least 1, not {arguments.jobs}")
    if arguments.task not in (None, *map(str, range(len(tasks))), *[TRUNK] * bool(study.trunk)):
        raise UserError(f"--task {arguments.task}: this study's tasks are 0 to {len(tasks) - 1}")

    with signals.handled():
        study.guard()
        found = call("survey:survey", study)
        if arguments.list:
            _list(study, found, len(gpu_shares(found, arguments.jobs)))
            return 0
        with FileLock(study.folder / LOCK):
            if read_manifest(study.folder).get("auto", found.auto) != found.auto:  # another job of an array was first
                found = call("survey:survey", study)
            study.write_manifest(found)
        if not all(task.done for task in found.trunks):
            outcome, found = _train_trunk(study, arguments.jobs)
            if outcome.stopped or outcome.failures:
                return _conclude(outcome)
        if arguments.task == TRUNK:
            return 0
        left = [
            task for number, task in enumerate(found.tasks) if not task.done and arguments.task in (None, str(number))
        ]
        print(
            f"{sum(task.done for task in found.tasks)} of {len(tasks)} runs are done already in {study.folder}",
            flush=True,
        )
        shares = gpu_shares(found, arguments.jobs)
        # With all cores, instead of in one job while the others wait for it.
        warming = [replace(task, only_features=True) for task in left[: found.is_light and len(shares) > 1]]
        outcome = run_tasks(study, warming, shares[:1])
        outcome = outcome if outcome.stopped else run_tasks(study, left, shares)
        # Of an array's jobs, the last one compares.
        if not outcome.stopped and (arguments.task is None or all(t.done for t in call("survey:survey", study).tasks)):
            _compare(study, outcome)
        return _conclude(outcome)


def _list(study: Study, found: Survey, jobs: int) -> None:
    threads = max(1, len(os.sched_getaffinity(0)) // jobs)
    estimates = call("survey:estimate", study, found, threads if jobs > 1 else None)
    for number, task in [*((TRUNK, task) for task in found.trunks), *enumerate(found.tasks)]:
        print(
            f"{number:>5}  " + (f"done   {task}" if task.done else f"to do  {task}{_about(estimates[task.variant][0])}")
        )
    seconds = [
        sum(estimates[task.variant][0] for task in tasks if not task.done) for tasks in (found.trunks, found.tasks)
    ]
    if estimates:
        storing = max(once for _, once in estimates.values()) * len(study.folds)
        print(
            f"Each variant has run for a step. With {jobs} at a time{_about(seconds[0] + seconds[1] / jobs + storing)}."
        )


def _about(seconds: float) -> str:
    if math.isnan(seconds):
        return ": no estimate without an RPN"
    unit, length = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
    return f": about {seconds / length:.{1 if unit == 'h' else 0}f} {unit}"


def _train_trunk(study: Study, jobs: int | None) -> tuple[Outcome, Survey]:
    with FileLock(study.folder / f"{LOCK}-{TRUNK}"):  # one job of an array trains it, and the others wait
        found = call("survey:survey", study)
        shares = gpu_shares(replace(found, is_light=False), jobs)
        outcome = run_tasks(study, [task for task in found.trunks if not task.done], shares)
        return outcome, call("survey:survey", study)


def _compare(study: Study, outcome: Outcome) -> None:
    from detlight.studies.reporting import compare_study

    try:
        call("cost:measure_costs", study)
        print()
        compare_study(study.folder)
    except UserError as error:
        if not outcome.failures:
            raise
        print(f"There is no comparison: {error}")


def _conclude(outcome: Outcome) -> int:
    if outcome.stopped:
        print("Stopped. To go on, run the same command again.")
        return outcome.stopped
    for failure in outcome.failures:  # once more, where they are seen
        print(f"error: {failure}", file=sys.stderr)
    return 1 if outcome.failures else 0


if __name__ == "__main__":
    run(main)
