"""Our MMLU beside lm-evaluation-harness on 40 questions, without loading time.

python tests/benchmarks/mmlu_against_harness.py MMLU_FOLDER [MODEL]    (needs `pip install lm-eval`)
"""

import sys
import time

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import tam
from eval import evaluator


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def main(data, name="EleutherAI/pythia-70m"):
    model, tokenizer = tam.load(name)
    task = evaluator("mmlu", data=data, subjects="anatomy", limit=40)
    questions = task._encode(tokenizer, "anatomy", *task.items["anatomy"])
    requests = [
        Instance("loglikelihood", {}, (tokenizer.decode(question.context), f" {letter}"), 0)
        for question in questions
        for letter in "ABCD"
    ]
    task.run(model, tokenizer)  # warm up
    ours, theirs = [], []
    for batch_size in (1, 4, 16):
        harness = HFLM(
            name, batch_size=batch_size, device="cpu", dtype="float32", trust_remote_code=True
        )
        result, seconds = timed(lambda: task.run(model, tokenizer))
        ours.append(seconds)
        scores, seconds = timed(lambda lm=harness: lm.loglikelihood(requests, disable_tqdm=True))
        theirs.append(seconds)
        print(f"batch size {batch_size}: harness {theirs[-1]:.1f} s, ours {ours[-1]:.2f} s")
    got = torch.tensor([row["logprobs"] for row in result.samples])
    want = torch.tensor([logprob for logprob, _ in scores]).view(-1, 4)
    print(f"Its best over our median: {min(theirs) / sorted(ours)[1]:.1f}×")
    print(f"Same predictions: {torch.equal(got.argmax(1), want.argmax(1))}")
    print(f"Largest difference in log-probability: {(got - want).abs().max():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
