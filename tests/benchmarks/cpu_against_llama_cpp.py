"""A Phi's speed and memory on a CPU: plain transformers, our two kinds of packing, and llama.cpp.

python tests/benchmarks/cpu_against_llama_cpp.py [MODEL]

Each contender has a process of its own, so that its peak memory is its own. llama.cpp is timed if
`llama-bench` is on the path, and needs `pip install gguf`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import tam
from eval.core.measure import seconds
from eval.scoring.timing import Contender, take_turns

SHORT, LONG, NEW, REPEATS = 20, 512, 16, 3
LOADERS = {
    "transformers": partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32),
    "default": lambda name: tam.load(name, frozen=True)[0],
    "8bit": lambda name: tam.load(name, frozen=True, quantize="8bit")[0],
}


@torch.no_grad()
def rates(contender, name):
    """Tokens a second: the short prompt, the long one, and generation after the long one."""
    loaded = []
    loading = seconds(lambda: loaded.append(LOADERS[contender](name)), torch.device("cpu"))
    ids, race = torch.randint(1000, (1, LONG)), partial(take_turns, {"": Contender(loaded[0])})
    race(ids[:, :SHORT], 1, False)  # a warm-up
    short = [race(ids[:, :SHORT], 1, False)[""] for _ in range(REPEATS)]
    long = [race(ids, NEW, False)[""] for _ in range(REPEATS)]
    costs = ([x.prompt for x in short], [x.prompt for x in long], [x.decoding for x in long])
    return [*(1 / median(x) for x in costs), loading]


def write_gguf(name, path):
    """In Q8_0, with no tokenizer: llama-bench reads random tokens."""
    import gguf

    model = AutoModelForCausalLM.from_pretrained(name)
    config, writer = model.config, gguf.GGUFWriter(path, "phi2")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_rope_dimension_count(model.model.layers[0].self_attn.rotary_ndims)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.PHI2, config.num_hidden_layers)
    for key, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def run(*command):
    """What a process prints as JSON, and its peak resident memory in GB."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed.")
    return json.loads(printed), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main(name="microsoft/phi-1_5"):
    row = "{:14}{:>12.1f}{:>12.1f}{:>12.1f}{:>10.1f}{:>10}".format
    print(f"tokens/s{'':9}prompt {SHORT}  prompt {LONG}  generation   peak GB    load s")
    for contender in LOADERS:
        (*speeds, loading), peak = run(sys.executable, __file__, "rates", contender, name)
        print(row(contender, *speeds, peak, round(loading)), flush=True)
    if not shutil.which("llama-bench"):
        return print("llama.cpp was not timed: llama-bench is not on the path.")
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, __file__, "write_gguf", name, path := Path(folder, "q8_0.gguf"))
        bench = [
            "llama-bench",
            "-m",
            path,
            "-t",
            torch.get_num_threads(),
            "-r",
            REPEATS,
            "-o",
            "json",
        ]
        prompts, _ = run(*bench, "-p", f"{SHORT},{LONG}", "-n", 0)
        tokens, peak = run(*bench, "-p", 0, "-n", NEW, "-d", LONG)
    print(row("llama.cpp Q8_0", *(median(x["samples_ts"]) for x in prompts + tokens), peak, ""))


if __name__ == "__main__":
    if part := {"rates": rates, "write_gguf": write_gguf}.get("".join(sys.argv[1:2])):
        print(json.dumps(part(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
