"""How little harm each measure of MMLU sees, on the questions of configs/callbacks/mmlu_cpu.yaml.

    python tests/benchmarks/mmlu_sensitivity.py [MODEL]

It harms the model by degrees, by scaling down the output of every MLP, and judges each degree
against the untouched model. Perplexity on WikiText-2 says how large the harm is.
"""

import sys
from functools import partial

import yaml

import tam
from eval import evaluator
from eval.bias.hooks import Hooks
from eval.core.results import Saved
from eval.output.tables import show
from eval.output.verdicts import Line, changes, verdict_table

HARMS = (0.01, 0.03, 0.1, 0.2, 0.35, 0.5)
MEASURES = {
    "mmlu": ("accuracy", "right_probability", "flips", "divergence"),
    "perplexity": ("perplexity",),
}


def scored(task, model, tokenizer, harm):
    with Hooks(model) as hooks:
        for layer in range(model.config.num_hidden_layers):
            hooks.mlp_output(layer, partial(lambda share, x: x * (1 - share), harm))
        result = task.run(model, tokenizer)
    document = {"task": task.task, "data_digest": result.data, "settings": {}}
    document |= {"metrics": result.metrics, "details": result.details, "n": result.n}
    return Saved.in_memory(document, result.samples)


def main(name="microsoft/phi-1_5"):
    with open("configs/callbacks/mmlu_cpu.yaml") as file:
        settings = yaml.safe_load(file)["init_args"]["settings"]
    tasks = [
        evaluator("mmlu", **settings),
        evaluator("perplexity", max_length=128, stride=128, limit=6),
    ]
    model, tokenizer = tam.load(name, device="auto", frozen=True)
    untouched = [scored(task, model, tokenizer, 0) for task in tasks]
    for harm in HARMS:
        found = {}
        for task, before in zip(tasks, untouched, strict=True):
            found |= changes(before, scored(task, model, tokenizer, harm), MEASURES[task.task])
        lines = [Line.of(measure, change) for measure, change in found.items()]
        show([verdict_table(f"MLPs scaled down by {harm:.0%}", lines)])
        sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
