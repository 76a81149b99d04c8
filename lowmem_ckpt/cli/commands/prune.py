"""Keep the best or latest checkpoints, remove damaged ones, or strip a recoverable.

This only prints its plan, unless --apply is given. The options can be combined. A checkpoint is
read to its end before others go for its sake, and a damaged one never counts as kept.
Of several folders, each is ranked by itself, and one that may be training keeps its latest.
"""

import argparse
from pathlib import Path
from typing import Any

from lowmem_ckpt.cli import commands, output
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.tools import choosing, experiments, prune, space

EXAMPLE = "lowmem-ckpt prune results/save --best 3 --min-key WER --latest 1 --strip optimizer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    commands.add_folders(parser, "DIR", "a folder of checkpoints")
    add("--latest", type=commands.count, metavar="N", help="keep the N latest")
    add("--best", type=commands.count, metavar="N", help="keep the N best by a key")
    commands.add_keys(parser)
    add("--damaged", action="store_true", help="read all checkpoints, and remove the damaged")
    add("--set-aside", action="store_true", help="remove those that rollbacks have set aside")
    commands.add_names(parser, "--strip", "remove these recoverables from all but the latest")
    add("--no-verify", action="store_true", help="read no data, and go by the damage that is known")
    add("--apply", action="store_true", help="carry the plan out")
    add("--json", action="store_true", help="print an object")


def run(options: argparse.Namespace) -> int:
    order, are_many = commands.order_for_best(options), commands.are_many(options)
    if not any((options.latest, options.best, options.damaged, options.strip, options.set_aside)):
        raise UsageError("Say what to do: --latest, --best, --damaged, --strip or --set-aside.")
    folders = experiments.find(options.paths, options.recursive)
    if options.strip:
        where = "any of the folders" if are_many else folders[0]
        choosing.require_known(options.strip, experiments.recoverables_in(folders), where)
    request = prune.Request(
        *(options.latest, options.best, order, options.damaged, options.strip, options.set_aside),
        is_one_of_many=are_many,
        linked=experiments.link_targets(folders),
    )
    removal, steps = space.Removal(), []

    def prune_one(folder: Path) -> dict[str, Any]:
        checkpoints = choosing.checkpoints_in(folder)
        with output.progress("Verifying", None) as count:
            plan = prune.Plan(checkpoints, request, None if options.no_verify else count)
        size, freed, warnings = plan.size(), removal.frees(plan.doomed()), list(plan.warnings())
        if options.apply:
            plan.apply()
        steps.extend(plan.steps)
        if not options.json:
            _print_plan(plan, size, freed, are_many)
        for warning in warnings:
            output.warn(f"{folder}: {warning}" if are_many else warning)
        return {
            "path": folder,
            "size": size,
            "freed": freed,
            "may_be_training": plan.may_be_training,
        }

    results, is_complete = commands.for_each(folders, prune_one, options)
    freed = sum(result["freed"] for result in results)
    if options.json:
        described = {"checkpoints": list(map(_describe, steps)), "folders": results}
        output.print_json({"applied": options.apply, "freed": freed, **described})
    else:
        _print_summary(steps, sum(result["size"] for result in results), freed, options.apply)
    has_damage = any(step.stored.damage and step.action != prune.DELETE for step in steps)
    return output.OK if is_complete and not has_damage else output.FINDING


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


def _print_plan(plan: prune.Plan, size: int, freed: int, has_heading: bool) -> None:
    def why(step: prune.Step) -> str:
        parts = [f"loses {', '.join(part.name for part in step.parts)}"] if step.parts else []
        return "; ".join([*step.reasons, *parts])

    if has_heading:
        sizes = f"{output.size_text(freed)} of {output.size_text(size)} to free"
        print(output.one_line(f"{plan.folder}: {sizes}"))
    output.print_table(
        (step.action, step.stored.path.name, output.meta_text(step.stored.meta), why(step))
        for step in plan.steps
    )
    print()


def _print_summary(steps: list[prune.Step], size: int, freed: int, is_applied: bool) -> None:
    actions = [step.action for step in steps]
    deleted, stripped = actions.count(prune.DELETE), actions.count(prune.STRIP)
    summary = f"{deleted:,} deleted, {stripped:,} stripped, {output.size_text(freed)} freed"
    summary += f" of {output.size_text(size)}"
    if not (deleted or stripped):
        print("There is nothing to remove.")
    elif is_applied:
        print(f"Done: {summary}.")
    else:
        print(f"Nothing was changed. With --apply: {summary}.")
    if any("opt" in part.name for step in steps for part in step.parts):
        print("Without its optimizer, a checkpoint can be evaluated, but not trained further.")
