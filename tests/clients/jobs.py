"""Real jobs for other people's packages, as a script: `jobs.py NAME MODELS OUTPUT`.

It knows nothing of cuonnx. It writes the job's answer, and whose sessions gave it, as JSON.
"""

import gc
import json
import sys
from pathlib import Path

import numpy as np

TEXTS = ["A dog runs along the beach.", "Où est la gare ?", "The invoice is due on Friday. " * 9]
LINES = ["Fresh bread every morning", "Open 7 days, 8 to 18", "Platform 4: Harbour Line"]


def fastembed(models):
    from fastembed import TextEmbedding

    name, folder = "sentence-transformers/all-MiniLM-L6-v2", str(models / "minilm")
    model = TextEmbedding(name, specific_model_path=folder)
    return model, [*model.embed(TEXTS), *model.embed(TEXTS, batch_size=1)]


def rapidocr(models):
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (720, 280), "white")
    for n, line in enumerate(LINES):
        ImageDraw.Draw(page).text((30, 30 + 80 * n), line, "black", font_size=40)
    result = (reader := RapidOCR())(np.asarray(page))
    return reader, [result.txts, result.boxes, result.scores]


def magika(models):
    from magika import Magika

    root, sorter = Path(__file__).parent.parent.parent, Magika()
    names = ["pyproject.toml", "README.md", "cuonnx/errors.py", "bench/results.json"]
    results = sorter.identify_paths([root / name for name in names])
    return sorter, [[str(r.output.label) for r in results], [r.score for r in results]]


def piper(models):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(models / "speech/piper.onnx", models / "speech/piper.json")
    no_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = voice.synthesize("The train leaves at noon. Mind the gap!", no_noise)
    return voice, [chunk.audio_float_array for chunk in chunks]


def optimum(models):
    """It exports a model, and writes with its cache: through `run`, and then IOBinding."""
    import onnxruntime
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    name = "distilbert/distilgpt2"
    if not (folder := models / "optimum").exists():
        ORTModelForCausalLM.from_pretrained(name, export=True).save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    on_gpu = onnxruntime.get_device() == "GPU"
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    model = ORTModelForCausalLM.from_pretrained(folder, provider=provider)
    prompt = AutoTokenizer.from_pretrained(folder)("The harbour at night", return_tensors="pt")
    tokens = []
    for model.use_io_binding in (False, True):
        tokens.append(model.generate(**prompt.to(model.device), max_new_tokens=24, do_sample=False))
    return model, tokens


if __name__ == "__main__":
    name, models, output = sys.argv[1:]
    client, answer = globals()[name](Path(models))
    sessions = [x for x in gc.get_objects() if "run_with_iobinding" in dir(type(x))]
    engines = sorted(
        {f"{type(s).__module__.split('.')[0]} {s.get_providers()[0]}" for s in sessions}
    )
    report = {"engines": engines, "answer": answer}
    Path(output).write_text(json.dumps(report, default=lambda array: array.tolist()))
