"""`ort-attention fuse`."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import shlex
from pathlib import Path
from typing import Any

from ort_attention.analysis.signature import Signature
from ort_attention.api import Fused, Job, run_job, tokenizer_of
from ort_attention.cli import options, reports, terminal
from ort_attention.cli.writing import Rewritten, shared_weights, write_all
from ort_attention.errors import InputError
from ort_attention.files import load_model
from ort_attention.files.folders import pair_models
from ort_attention.files.hub import is_hub_name
from ort_attention.generation.calibration import read_prompts
from ort_attention.passes.cache.quantise import FORMATS
from ort_attention.passes.options import Options
from ort_attention.verification.compare import Arrays
from ort_attention.verification.host import hosting


@dataclasses.dataclass(frozen=True)
class _Outcome:
    files: Rewritten
    fused: Fused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """examples:
  ort-attention fuse model.onnx -o fused.onnx
  ort-attention fuse smollm2 -o smollm2-fused --strict
  ort-attention fuse Xenova/all-MiniLM-L6-v2 --file onnx/model_quantized.onnx -o minilm
  ort-attention fuse smollm2 -o smollm2-int8 --kv-cache int8 --calibrate prompts.txt"""
    options.add_paths(parser)
    parser.add_argument("--strict", action="store_true", help="write nothing and exit 1 if any attention is left")
    options.add_rewrites(parser)
    options.add_inputs(parser)
    checking = parser.add_mutually_exclusive_group()
    checking.add_argument("--no-verify", action="store_true", help="do not compare the result with the original")
    checking.add_argument("--require-verified", action="store_true", help="write nothing and exit 1 if unverified")
    options.add_verify_seconds(parser)
    options.add_json(parser)
    options.add_hub(parser)
    cache = parser.add_argument_group("other forms of the cache; these change the model's inputs")
    form = cache.add_mutually_exclusive_group()
    form.add_argument("--static-cache", action="store_true", help="take the length on the device, for CUDA graphs")
    form.add_argument("--paged", action="store_true", help="keep the cache in pages, for batching servers")
    cache.add_argument(
        "--kv-cache", choices=FORMATS, help="store the cache in 8 bits; this changes the answers a little"
    )
    cache.add_argument(
        "--calibrate", type=Path, metavar="PROMPTS.txt", help="typical text for --kv-cache, a prompt a line"
    )
    cache.add_argument("--tokenizer", type=Path, metavar="FOLDER", help="for --calibrate, if not the model's folder")


def run(args: argparse.Namespace) -> int:
    if bool(args.kv_cache) != bool(args.calibrate):
        raise InputError("--kv-cache and --calibrate PROMPTS.txt go together")
    download, root = options.from_hub(args.input, args), args.input
    if download:
        is_one_file = len(download.models) == 1 and Path(args.output).suffix == ".onnx"
        root = download.models[0] if is_one_file else download.folder
    pairs = pair_models(root, args.output, download.models if download else None)
    with terminal.progress() as show, hosting():
        show("reading")
        originals = [load_model(source) for source, _ in pairs]
        given = options.inputs_for_each(args.inputs, originals)
        # A folder's other models keep their form. If none has a cache, the first is refused with the reason.
        cached = [model for model in originals if Signature(model).pasts] or originals
        shared, outcomes = shared_weights([source for source, _ in pairs], originals), []
        for (source, target), original, inputs, kept in zip(pairs, originals, given, shared, strict=True):
            progress = functools.partial(lambda name, text: show(f"{name}: {text}"), source.name)
            fused = run_job(original, _job(args, source, inputs, kept, has_cache=original in cached), progress)
            outcomes.append(_Outcome(Rewritten(source, target, original, fused.model), fused))
        if not (objection := _objection(outcomes, args)):
            show("writing")
            write_all(
                [outcome.files for outcome in outcomes],
                root,
                Path(args.output),
                download.companions if download else None,
            )

    if args.json:
        models = [_as_json(outcome) for outcome in outcomes]
        totals = {key: sum(model[key] for model in models) for key in ("fused", "left")}
        terminal.print_json({"written": not objection, **totals, "models": models})
    else:
        for outcome in outcomes:
            _print(outcome)
        if not objection:
            _print_closing(outcomes, Path(args.output) if root.is_dir() else pairs[0][1], args)
    for outcome in outcomes if not objection and not args.no_verify else ():
        if outcome.fused.is_unverified:
            terminal.warn(f"{outcome.files.source}: {outcome.fused.advice()}")
    if objection:
        terminal.fail(f"nothing was written: {objection}")
    return int(bool(objection))


def _job(
    args: argparse.Namespace, source: Path, inputs: Arrays | None, shared: frozenset[str], *, has_cache: bool
) -> Job:
    kv_cache = args.kv_cache if has_cache else None
    return Job(
        options=Options(
            attention_only=args.attention_only,
            skip_padding=args.skip_padding,
            static_cache=args.static_cache,
            shared_weights=shared,
        ),
        paged=args.paged and has_cache,
        kv_cache=kv_cache,
        prompts=read_prompts(args.calibrate, lambda: tokenizer_of(source, args.tokenizer)) if kv_cache else (),
        verify=not args.no_verify,
        verify_seconds=args.verify_seconds,
        inputs=inputs,
    )


def _objection(outcomes: list[_Outcome], args: argparse.Namespace) -> str | None:
    for fused in (outcome.fused for outcome in outcomes):
        if fused.verification.failures:
            return f"the fused model does not match the original; {fused.advice()}"
        if args.require_verified and fused.is_unverified:
            return f"--require-verified, and {fused.advice()}"
    left = sum(layer.kind == "attention" for outcome in outcomes for layer in outcome.fused.report.left)
    return f"--strict, and {left} of the attention layers could not be fused" if args.strict and left else None


def _as_json(outcome: _Outcome) -> dict[str, Any]:
    return {
        "input": str(outcome.files.source),
        "output": str(outcome.files.target),
        **reports.report_json(outcome.fused.report),
        "verification": reports.verification_json(outcome.fused.verification),
        "logit_change": outcome.fused.logit_change and dataclasses.asdict(outcome.fused.logit_change),
    }


def _print(outcome: _Outcome) -> None:
    terminal.say(str(outcome.files.source), "bold")
    reports.print_report(outcome.fused.report)
    if outcome.fused.report.changed or outcome.fused.verification.checks:
        reports.print_verdict(outcome.fused.verification)
    if change := outcome.fused.logit_change:
        terminal.say(
            f"On {change.tokens} calibration tokens the 8-bit cache moves logits by {change.mean:.3g} on average and "
            f"{change.largest:.3g} at most, keeps {change.same_choice:.1%} of the likeliest tokens, and takes "
            f"perplexity from {change.perplexity_before:.2f} to {change.perplexity_after:.2f}."
        )
    terminal.say("")


def _print_closing(outcomes: list[_Outcome], output: Path, args: argparse.Namespace) -> None:
    if not (changed := [outcome for outcome in outcomes if outcome.fused.report.changed]):
        same = output.resolve() == args.input.resolve()
        terminal.say(f"Nothing was changed{'' if same else f': {output} is a copy of the input'}.", "yellow")
        return
    terminal.say(f"Wrote {output}")
    terminal.say("Load it with the options that ort_attention.register(onnxruntime.SessionOptions()) returns.")
    files = changed[0].files
    if files.source.resolve() != files.target.resolve() and not changed[0].fused.report.already_fused:
        model = (
            [args.input.as_posix(), *(f"--file={file}" for file in args.file[:1])]
            if is_hub_name(args.input)
            else [str(files.source)]
        )
        flags = {
            "--attention-only": args.attention_only,
            "--skip-padding": args.skip_padding,
            "--no-skip-padding": args.skip_padding is False,
        }
        words = ["ort-attention", "bench", *model, *(flag for flag, is_given in flags.items() if is_given)]
        terminal.say(f"Next, see what it gains: {shlex.join(words)}")
