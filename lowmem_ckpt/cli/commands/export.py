"""Write a checkpoint's weights for use elsewhere, without any model code.

An OUTPUT that ends in .safetensors gets that format. Above --max-shard-size it becomes numbered
shards with an index, as transformers reads them. With several recoverables, each key starts
with its recoverable's name. Any other OUTPUT is a folder with one NAME.ckpt for each, which
plain SpeechBrain's Pretrainer reads. With --whole, the checkpoint is copied as it is into the
folder OUTPUT, from which a Checkpointer can then resume. That is the way out of a mirror.

With --hparams, OUTPUT is a folder that `from_hparams` of speechbrain.inference loads: the YAML,
a file for each loadable of its Pretrainer, and the recipe's own Python modules.
"""

import argparse

from lowmem_ckpt.cli import commands
from lowmem_ckpt.cli.output import OK, one_line, print_json, progress, size_text, warn
from lowmem_ckpt.errors import UsageError
from lowmem_ckpt.store.checkpoint import SUFFIX
from lowmem_ckpt.streaming.options import parse_size

EXAMPLE = "lowmem-ckpt export save/CKPT+best hub/model.safetensors --only model --dtype bfloat16"

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_SHORT_DTYPES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        type=commands.path,
        metavar="CKPT",
        help="a checkpoint, a run's folder, or one file of tensors",
    )
    add("output", type=commands.local_path, metavar="OUTPUT", help="NAME.safetensors, or a folder")
    commands.add_choice(parser)
    add("--hparams", type=commands.local_path, metavar="YAML", help="the YAML for inference")
    add(
        "--take",
        nargs="+",
        action="extend",
        default=[],
        type=_source,
        metavar="LOADABLE=SOURCE",
        help="with --hparams: take it from a file, a recoverable, or a part such as model.encoder",
    )
    add(
        "--only",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the recoverables to export (default: all that hold weights, so no optimizer)",
    )
    add("--dtype", type=_dtype, choices=_DTYPES, help="cast the floating-point weights")
    add("--max-shard-size", type=_size, metavar="SIZE", help="of tensor data (default: 5GB)")
    add("--strip-prefix", metavar="PREFIX", help='take it off the keys that have it, e.g. "model."')
    add("--untie", action="store_true", help="write tied weights under each of their names")
    add("--whole", action="store_true", help="copy the checkpoint as it is, into OUTPUT")
    add("--force", action="store_true", help="replace an earlier export")
    add("--json", action="store_true", help="report as JSON")


def run(options: argparse.Namespace) -> int:
    if options.take and not options.hparams:
        raise UsageError("--take needs --hparams.")
    if options.whole and options.hparams:
        raise UsageError("--whole does not go with --hparams.")
    checkpoint = commands.chosen(options.checkpoint, options)
    from lowmem_ckpt.tools.export import Request, export, export_whole

    request = Request(
        checkpoint,
        options.output,
        options.only,
        options.dtype,
        options.max_shard_size,
        options.strip_prefix,
        options.untie,
        options.force,
    )
    with progress("Exporting", None) as on_progress:
        if options.hparams:
            from lowmem_ckpt.tools.inference.folder import export_for_inference

            report = export_for_inference(request, options.hparams, dict(options.take), on_progress)
        else:
            report = (export_whole if options.whole else export)(request, on_progress)
    for warning in report.warnings:
        warn(warning)
    if options.json:
        files = [{"path": path, "size": size} for path, size in report.files.items()]
        print_json({**vars(report), "checkpoint": checkpoint, "files": files})
        return OK
    origin = "" if checkpoint == options.checkpoint else f" of {checkpoint}"
    print(one_line(f"Exported {', '.join(report.recoverables)}{origin}:"))
    for path, size in report.files.items():
        sources = report.sources.get(path.name.removesuffix(SUFFIX))
        origin = f", from {', '.join(sources)}" if sources else ""
        print("  " + one_line(f"{path} ({size_text(size)}){origin}"))
    if report.tied:
        name, kept = next(iter(report.tied.items()))
        more = f" (and {len(report.tied) - 1} more)" if len(report.tied) > 1 else ""
        print(one_line(f"{name} is tied to {kept}{more}, and is stored once. See --untie."))
    return OK


def _source(text: str) -> tuple[str, str]:
    name, _, source = map(str.strip, text.partition("="))
    if not (name and source):
        raise argparse.ArgumentTypeError(f"{text!r} is not like tokenizer=save/1000_unigram.model")
    return name, source


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no size like 2GB or 500MiB") from None
