"""Estimate the memory that a step of layer replacement needs, and say how to need less."""

from typing import TYPE_CHECKING, Any

from tam.training.memory import ADAM, Footprint, Sizes
from tam.training.sharding import FSDP2Strategy

if TYPE_CHECKING:
    from tam.training.replacement import LayerReplacement


def footprint_of(run: "LayerReplacement", sizes: Sizes) -> Footprint:
    trainer: Any = run.trainer
    data, phases = trainer.datamodule, {phase.name for phase in run.phases}
    tokens = getattr(data, "batch_size", 1) * getattr(data, "seq_len", 1)
    originals = sizes.attention * len(run.layers)
    trained = sizes.adapters(run.lora) if run.lora else originals
    frozen = sizes.parameters + (originals if run.lora else 0)
    first = 0 if run.lora else min(run.layers)
    passed = sizes.layers - first if "lm" in phases else 0  # blocks that backward goes through
    weights = frozen * sizes.item + 4 * trained
    weights -= run.packing_saves(sizes, sizes.layers - passed)
    optimizer = ADAM * trained
    if isinstance(trainer.strategy, FSDP2Strategy):  # callbacks still gather the weights
        optimizer = optimizer // trainer.world_size + 4 * trained // trainer.world_size
    elif trainer.world_size > 1:
        optimizer += 4 * trained  # DDP's buckets

    own = [sizes.attention_bytes(x.kept_copies) for x in run.samples.values()] or [0]
    block = sizes.block_bytes() + (3 * sizes.width * sizes.item if run.lora else 0)
    targets = len(run.harmed) * sizes.width * (4 + sizes.item) * ("transfer" in phases)
    if run.gradient_checkpointing:
        kept = max(passed * sizes.width * sizes.item, targets)
    else:
        kept = max(passed * block, targets + len(run.harmed) * block / 2) + sum(own)
    at_work = (block + max(own)) * (0.4 + run.gradient_checkpointing)  # a block in backward
    logits = sizes.logit_bytes(tokens) * ("lm" in phases)
    if run.distillation:  # the teacher's last hidden states, and its side of each chunk
        kept, logits = kept + 4 * sizes.width, logits * 5 / 3
    return Footprint(weights, optimizer, tokens * kept + max(tokens * at_work, logits))


def advice_for(run: "LayerReplacement") -> str:
    trainer: Any = run.trainer
    data = trainer.datamodule
    is_wide = trainer.precision == "32-true" and trainer.strategy.root_device.type == "cuda"
    options = {
        "--model.gradient_checkpointing true": not run.gradient_checkpointing,
        "a lower --data.batch_size with a higher --trainer.accumulate_grad_batches": (
            getattr(data, "batch_size", 1) > 1
        ),
        "--trainer.precision bf16-mixed": is_wide,
        "--model.lora.rank 16": run.lora is None,
        "fewer --model.layers": len(run.layers) > 1,
    }
    helpful = ", ".join(option for option, helps in options.items() if helps)
    return f"To need less, give {helpful + ', or ' if helpful else ''}a lower --data.seq_len."
