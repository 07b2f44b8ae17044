"""Every subcommand: its name, its class and its line of help. Classes are imported on use."""

from importlib import import_module
from typing import Any

# Evaluators: a model goes in, and a result comes out.
TASKS = {
    "perplexity": ("eval.perplexity.Perplexity", "Perplexity on text, overall or by position"),
    "synthetic": ("eval.synthetic.Synthetic", "Perplexity on periodic or sinusoidal sequences"),
    "mmlu": ("eval.mmlu.evaluator.MMLU", "MMLU: multiple choice in 57 subjects"),
    "longbench": ("eval.longcontext.longbench.LongBench", "LongBench v1: 21 long-context tasks"),
    "scrolls": ("eval.longcontext.scrolls.Scrolls", "SCROLLS: 7 long-text tasks"),
    "recall": ("eval.longcontext.recall.Recall", "Recall of planted facts, by length and depth"),
    "manyshot": ("eval.tasks.longcontext.manyshot.ManyShot", "TREC with hundreds of shots"),
    "cma": ("eval.bias.cma.CMA", "Bias: the heads that carry a gender stereotype"),
    "sfc": ("eval.bias.sfc.SFC", "Bias: gate the sparse features that those heads write"),
    "atlas": ("eval.bias.atlas.Atlas", "Bias: attention to two entities, and its mitigation"),
    "eap": ("eval.bias.eap.EAP", "Bias: the circuit of an association, by edge attribution"),
    "weat": ("eval.bias.weat.WEAT", "Bias: word association in each layer"),
    "speed": ("eval.speed.model.Speed", "Prefill and decoding speed, beside ordinary attention"),
}

# Everything else: a dataclass of settings with a method `main`.
COMMANDS = {
    "compare": ("eval.compare.command.Compare", "Compare result folders, with paired tests"),
    "experiments": ("eval.experiments.runner.Experiments", "Train and evaluate a grid of settings"),
    "report": ("eval.report.command.Report", "One page of all results, beside their controls"),
    "export": ("eval.export.Export", "Write a converted model as a Hugging Face folder"),
    "chat": ("eval.chat.Chat", "Try a model by hand"),
    "benchmark": ("eval.speed.benchmark.Benchmark", "Time and memory of each attention backend"),
}


def class_of(name: str) -> Any:
    module, _, attribute = {**TASKS, **COMMANDS}[name][0].rpartition(".")
    return getattr(import_module(module), attribute)
