"""`ort-attention unfuse`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ort_attention.api import Job, verify_rewrite
from ort_attention.cli import options, reports, terminal
from ort_attention.cli.writing import Rewritten, write_all
from ort_attention.files import load_model
from ort_attention.files.folders import pair_models
from ort_attention.graph.operators import our_nodes
from ort_attention.passes.unfuse.linear import linear_nodes
from ort_attention.unfuse import unfuse_model
from ort_attention.verification import Verification


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ort-attention unfuse fused.onnx -o standard.onnx"
    options.add_paths(parser)
    options.add_inputs(parser)
    parser.add_argument("--no-verify", action="store_true", help="do not compare the result with the original")
    options.add_verify_seconds(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    results: list[tuple[Rewritten, int, Verification]] = []
    with terminal.progress() as progress:
        pairs = pair_models(args.input, args.output)
        originals = [load_model(source) for source, _ in pairs]
        given = options.inputs_for_each(args.inputs, originals)
        for (source, target), original, inputs in zip(pairs, originals, given, strict=True):
            model = original
            if count := len(our_nodes(original) + linear_nodes(original)):
                progress(f"{source.name}: expanding")
                unfuse_model(model := original.clone())
            verification = verify_rewrite(
                original,
                model,
                Job(verify=not args.no_verify, verify_seconds=args.verify_seconds, inputs=inputs),
                progress,
            )
            results.append((Rewritten(source, target, original, model), count, verification))
        if equal := not any(verification.failures for *_, verification in results):
            progress("writing")
            write_all([files for files, *_ in results], args.input, Path(args.output))

    if args.json:
        models = [
            {
                "input": str(f.source),
                "output": str(f.target),
                "expanded": n,
                "verification": reports.verification_json(v),
            }
            for f, n, v in results
        ]
        terminal.print_json({"written": equal, "models": models})
    else:
        for files, count, verification in results:
            terminal.say(f"{files.source}: expanded {count} nodes.", "bold")
            if count:
                reports.print_verdict(verification)
        if equal:
            terminal.say(f"Wrote {args.output}")
    for files, count, verification in results:
        if count and not args.no_verify and verification.status == "unverified":
            terminal.warn(f"{files.source}: the expanded model is unverified: {'; '.join(verification.notes)}")
    if not equal:
        terminal.fail("nothing was written: the expanded model does not match the fused one")
    return int(not equal)
