"""Make a run go on from an earlier checkpoint. Stop the job first.

The later checkpoints are set aside, and none is deleted. The same command does nothing the second
time, so it can stand in the script of a job that is requeued. --undo takes the run's folder. It
brings them back, and sets aside what was saved since.
"""

import argparse
import shlex

from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.tools import choosing, rollback
from lowmem_ckpt.tools.position import position_of

EXAMPLE = "lowmem-ckpt rollback results/save --min-key loss"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=commands.path, metavar="CKPT", help="a checkpoint, or a run's folder")
    commands.add_choice(parser)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--again", action="store_true", help="act even if this was done before")
    how.add_argument("--undo", action="store_true", help="take the last rollback back")
    add("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> int:
    path, order = options.path, commands.choice_of(options)
    if options.undo and order:
        raise UsageError("--undo takes back the last rollback, so there is nothing to choose.")
    if options.undo:
        outcome = rollback.undo(choosing.folder_of_run(path) or rollback.run_of(path))
    else:
        outcome = rollback.roll_back(
            path if order else commands.chosen(path, options), order, options.again
        )
    resume = outcome.resume
    if options.json:
        output.print_json({**vars(outcome), "resume": resume and resume.path})
        return output.OK
    if not outcome.has_acted:
        print("This rollback was made before, so nothing was changed. --again makes it once more.")
    for verb, paths in (("Set aside", outcome.set_aside), ("Brought back", outcome.brought_back)):
        if paths:
            print(f"{verb} {output.counted(len(paths), 'checkpoint')}:")
            output.print_table([[path] for path in paths], indent=2)
    if resume:
        position = output.position_text(position_of(resume))
        print(output.one_line(f"A resume takes {resume.path}{position and f' ({position})'}."))
    if outcome.set_aside and not options.undo:
        print(
            output.one_line(
                f"To take this back: lowmem-ckpt rollback --undo {shlex.quote(str(outcome.folder))}"
            )
        )
    return output.OK
