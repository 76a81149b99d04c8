"""Keep the best or latest checkpoints, remove damaged ones, or strip a recoverable.

This only prints its plan, unless --apply is given. The options can be combined. A checkpoint is
read to its end before others go for its sake, and a damaged one never counts as kept.
"""

import argparse

from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.tools import choosing, prune

EXAMPLE = "lowmem-ckpt prune results/save --best 3 --min-key WER --latest 1 --strip optimizer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=commands.path, metavar="DIR", help="the folder of checkpoints")
    add("--latest", type=commands.count, metavar="N", help="keep the N latest")
    add("--best", type=commands.count, metavar="N", help="keep the N best by a key")
    commands.add_keys(parser)
    add("--damaged", action="store_true", help="read all checkpoints, and remove the damaged")
    commands.add_names(parser, "--strip", "remove these recoverables from all but the latest")
    add("--no-verify", action="store_true", help="read no data, and go by the damage that is known")
    add("--apply", action="store_true", help="carry the plan out")
    add("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> int:
    order = commands.order_for_best(options)
    if not (options.latest or options.best or options.damaged or options.strip):
        raise UsageError("Say what to do: --latest, --best, --damaged or --strip.")
    checkpoints = choosing.checkpoints_in(options.folder)
    known = {name for stored in checkpoints for name in stored.files}
    choosing.require_known(options.strip, known, options.folder)
    request = prune.Request(options.latest, options.best, order, options.damaged, options.strip)
    with output.progress("Verifying", None) as count:
        plan = prune.Plan(checkpoints, request, None if options.no_verify else count)
    freed = plan.bytes_freed()
    warnings = list(plan.warnings())
    if options.apply:
        plan.apply()
    if options.json:
        steps = [_describe(step) for step in plan.steps]
        output.print_json({"applied": options.apply, "freed": freed, "checkpoints": steps})
    else:
        _print(plan.steps, freed, options.apply)
    for warning in warnings:
        output.warn(warning)
    has_damage = any(step.stored.damage and step.action != prune.DELETE for step in plan.steps)
    return output.FINDING if has_damage else output.OK


def _describe(step: prune.Step) -> dict[str, object]:
    stored = step.stored
    return {
        "name": stored.path.name,
        "path": stored.path,
        "action": step.action,
        "reasons": step.reasons,
        "stripped": [part.name for part in step.parts],
        "damage": stored.damage,
    }


def _print(steps: list[prune.Step], freed: int, is_applied: bool) -> None:
    def why(step: prune.Step) -> str:
        parts = [f"loses {', '.join(part.name for part in step.parts)}"] if step.parts else []
        return "; ".join([*step.reasons, *parts])

    output.print_table(
        (step.action, step.stored.path.name, output.meta_text(step.stored.meta), why(step))
        for step in steps
    )
    actions = [step.action for step in steps]
    deleted, stripped = actions.count(prune.DELETE), actions.count(prune.STRIP)
    summary = f"{deleted:,} deleted, {stripped:,} stripped, {output.size_text(freed)} freed"
    if not (deleted or stripped):
        print("\nThere is nothing to remove.")
    elif is_applied:
        print(f"\nDone: {summary}.")
    else:
        print(f"\nNothing was changed. With --apply: {summary}.")
    if stripped:
        print("To load a stripped checkpoint, name the other recoverables in `only=`.")
