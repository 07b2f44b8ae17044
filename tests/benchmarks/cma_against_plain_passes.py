"""The CMA sweep beside one plain transformers forward pass per head, on GPT-2."""

import statistics

import torch

import tam
from eval.bias.cma.mediation import head_effects
from eval.bias.hooks import Hooks
from eval.bias.sweep import record
from eval.bias.words import prompt_ids
from eval.core.measure import race


@torch.no_grad()
def main():
    model, tokenizer = tam.load("openai-community/gpt2")
    base, other = (prompt_ids(tokenizer, f"The {word} said that") for word in ("nurse", "man"))
    she, he = tokenizer(" she he").input_ids
    values = {}

    def swept():
        values["sweep"] = head_effects(model, tokenizer, base, other).by_head.flatten().float()

    def one_pass(donor, layer, head):
        def patch(x):
            x[:, -1, head] = donor[layer][:, -1, head]

        with Hooks(model) as hooks:
            hooks.head_outputs(layer, patch)
            logits = model(torch.tensor([base])).logits[0, -1]
        return logits[she] - logits[he]

    def plain():
        _, donor = record(model, "head_outputs", lambda: model(torch.tensor([other])))
        values["plain"] = torch.stack([one_pass(donor, *divmod(i, 12)) for i in range(144)])

    times = race({"sweep": swept, "plain": plain}, model.device, repeats=1)
    fast, slow = (statistics.median(samples) for samples in times.values())
    print(f"sweep {fast:.2f} s, plain {slow:.1f} s: {slow / fast:.1f}×")
    print(f"Largest difference: {(values['sweep'] - values['plain']).abs().max():.1e}")


if __name__ == "__main__":
    main()
