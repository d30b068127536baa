"""Generates docs/operators.md from the registry and the recorded results.

The page does not depend on which version of onnx is installed.
"""

import json
from pathlib import Path

from cuonnx.ops import registry
from tests.standard import known_failures

RESULTS = Path(__file__).with_name("results.json")
MISSING = Path(__file__).with_name("missing_microsoft.txt")
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

_TEMPLATE = """\
# Operators

`python -m tests.standard numpy gpu` runs the node tests that come with ONNX and writes this page.

{summary}

Each test has its own tolerance, except that float16 is allowed a relative error of 0.002 and
bfloat16 one of 1/64: the expected values were rounded at every step, and cuonnx rounds once.
"No CPU fallback" counts the tests that pass with `session.disable_cpu_ep_fallback` set.

## The standard's operators

cuonnx supports the default domain in every opset, with the model zoo's experimental operators
except ATen and GRUUnit. An operator marked "own" is implemented in `cuonnx/ops`. One marked "body"
runs as the function body that the standard gives for it, and is fused like any other part of the
graph. The columns count the tests that pass, including those of an operator's expanded form.

Function bodies and element types come from the installed `onnx`, which may be as old as 1.19. An
`onnx` that is older than the model's opset lacks the operators, attributes and types that were
added since, and cuonnx refuses those.

{operators}

## ai.onnx.ml

cuonnx has every operator of this domain, in every version:

{ml}

## onnxruntime's own domains

ONNX has no tests for these, so `tests/ops/microsoft` checks them. Of the operators that
onnxruntime 1.32 defines in `com.microsoft`, cuonnx has these:

{microsoft}

It refuses a model with any of the others:

{missing}

It has all of `com.microsoft.nchwc`, and all of `com.ms.internal.nhwc` but MaxUnpool,
QLinearAveragePool, QLinearConvTranspose and Resize.

## Language models

`tests/test_builder_models.py` runs tiny models from onnxruntime-genai 0.18's builder, over a prompt
and later steps at batch 2: Llama, Phi-3, Qwen3, Qwen3.5, Gemma 2 and 3, LFM2 with and without
experts, and gpt-oss. It compares their logits with those of onnxruntime's CPU provider, which runs
each model as the builder writes it for the CPU. What only onnxruntime's CUDA provider runs has not
been compared with that provider.

| Feature | Runs | Is refused |
| --- | --- | --- |
| KV caches | growing, preallocated, borrowed, evicting, paged | `qk_output` with eviction |
| their types | floats, int8, int4, fp8 | fp4, scales for each token, Hadamard rotations |
| `MatMulNBits` | 2, 4 or 8 bits; portable, or pre-packed for sm_80 or sm_90 | other widths |
| experts | floats; 2, 3, 4 or 8 bits, also pre-packed; MXFP4, NVFP4, fp8 | a layout in doubt |
| linear attention | every update rule, windows of states, packed sequences | |
| causal convolutions | dilation, windows, packed sequences | `ndim` above 1, `kernel_delta` |

### The layout of QMoE's integers

Without `weights_prepacked`, onnxruntime's CUDA provider reads them as pre-packed, and its CPU
provider as portable. Only a node in half precision whose sizes are multiples of 64 can be
pre-packed. cuonnx takes it to be so if its weights are declared as `[expert, input, output]`, as
the builder's are for CUDA. With the other shape, the file may be either. A session on a GPU then
refuses it, until you set the attribute to 1 or 0. A session on the CPU reads it as portable.

### Costs

- Experts are chosen on the GPU. Up to 8 tokens, or twice the experts divided by `k` if that is
  more, read only their own experts' weights, which stay packed. More tokens take another trace.
  They are grouped by expert, and the arena then holds two dequantised copies of a layer's experts.
- Linear attention takes the tokens of a prompt one after another, in one kernel.
- A quantised cache is dequantised in each call.
- PagedAttention copies its whole cache in each call, and pads the sequences to the longest.
- SparseAttention masks the hidden blocks, and does not skip them.

## Tests that fail

{failures}
"""


def text():
    results = json.loads(RESULTS.read_text())
    runs = {tuple(key.split()): results[key] for key in sorted(results, reverse=True)}
    return _TEMPLATE.format(
        summary=_summary(runs),
        operators=_operators(runs),
        microsoft=", ".join(registry.names(registry.MICROSOFT)) + ".",
        ml=", ".join(registry.names("ai.onnx.ml")) + ".",
        missing=", ".join(MISSING.read_text().split()) + ".",
        failures=_failures(runs),
    )


def _summary(runs):
    rows = []
    for (place, version), run in runs.items():
        tests, *passes = map(sum, zip(*run["counts"].values(), strict=True))
        passed, alone = (f"{count} ({count / tests:.1%})" for count in passes)
        rows.append([run["device"], version, tests, passed, alone if place == "gpu" else ""])
    return _table(["Runs on", "onnx", "Tests", "Pass", "No CPU fallback"], rows)


def _operators(runs):
    newest = {}
    for place, version in runs:
        newest.setdefault(place, version)
    columns = {}
    for place, version in newest.items():
        counts = runs[place, version]["counts"]
        columns[f"{'NumPy' if place == 'numpy' else 'GPU'}, onnx {version}"] = counts, 1
        if place == "gpu":
            columns["No CPU fallback"] = counts, 2
    kinds = {name: "missing" for run in runs.values() for name in run["counts"]}
    kinds |= {name: "body" for run in runs.values() for name in run["bodies"]}
    for domain in {name.rpartition(".")[0] for name in kinds}:
        kinds |= {f"{domain}.{name}".lstrip("."): "own" for name in registry.names(domain)}
    rows = [
        [
            name,
            kind,
            *(f"{c[name][n]}/{c[name][0]}" if name in c else "" for c, n in columns.values()),
        ]
        for name, kind in sorted(kinds.items())
    ]
    return _table(["Operator", "Definition", *columns], rows)


def _failures(runs):
    groups = {}
    for (place, version), run in runs.items():
        for name in run["failed"]:
            reason = known_failures(place, version).get(name, "Not explained yet.")
            names, places = groups.setdefault(reason, ({}, {}))
            names[f"`{name}`"] = places[f"{run['device']}, onnx {version}"] = None
    rows = [[", ".join(names), "; ".join(places), why] for why, (names, places) in groups.items()]
    return _table(["Tests", "Where", "Why"], rows) if rows else "None."


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
