"""Each private name of a library that we use is still there, and still does what we need."""

import copy
import inspect
import re
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import ModelParallelStrategy
from transformers import AutoModelForCausalLM

import tam
import tiny
from tam.support.internals import lightning, transformers
from tam.support.internals import torch as torch_internals
from tam.support.internals.transformers import import_without_hub_kernels


def test_the_fused_kernel_gives_the_log_sum_exp():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    _, lse = torch_internals.cpu_attention(q, k, v, scale=1.0)
    torch.testing.assert_close(lse, (q @ k.mT).logsumexp(-1))


def test_hooks_come_off_a_copy_and_stay_on_the_original():
    def double(module, args, output):
        return 2 * output

    original = torch.nn.Identity()
    original.register_forward_hook(double)
    torch_internals.drop_hooks(twin := copy.copy(original), double)
    assert (original(3), twin(3)) == (6, 3)


def test_a_config_s_copy_names_another_attention():
    model = tiny.model()
    model.set_attn_implementation("eager")
    other = transformers.with_attention(model.config, "sdpa")
    assert list(map(transformers.attention_name, (model.config, other))) == ["eager", "sdpa"]


def test_a_missing_file_is_none(host):
    assert Path(transformers.optional_file(host, "config.json", None)).is_file()
    assert transformers.optional_file(host, "absent.json", None) is None


def test_chosen_modules_load_in_float32(host):
    class Host(type(AutoModelForCausalLM.from_pretrained(host))):
        def __init__(self, config):
            super().__init__(config)
            transformers.keep_in_float32(self, {"layers.0."})

    layers = Host.from_pretrained(host, dtype=torch.bfloat16).base_model.layers
    assert [next(layers[i].parameters()).dtype for i in (0, 1)] == [torch.float32, torch.bfloat16]


def test_lightning_has_what_we_override():
    ours = {name for name in vars(lightning.CLI) if re.match("_[a-z]", name)}
    assert ours == {"_parse_ckpt_path", "_run_subcommand"} <= vars(LightningCLI).keys()
    assert "_data_parallel_size" in inspect.getsource(ModelParallelStrategy.setup_environment)


def test_the_training_loop_can_be_read_and_bounded():
    trainer = Trainer(accelerator="cpu", accumulate_grad_batches=2, logger=False)
    lightning.set_max_steps(trainer, 7)
    assert trainer.max_steps == 7
    seen = []
    for _ in range(2):
        trainer.fit_loop.epoch_loop.batch_progress.increment_ready()
        seen.append(lightning.is_accumulating(trainer))
    assert seen == [True, False]
    assert lightning.batch_number(trainer) == 1


def test_a_checkpoint_callback_says_when_it_saves():
    by_steps = ModelCheckpoint(every_n_train_steps=7)
    by_clock = ModelCheckpoint(train_time_interval=timedelta(minutes=1))
    assert [lightning.saves_every(x) for x in (by_steps, by_clock)] == [7, 0]
    assert [bool(lightning.saves_by_clock(x)) for x in (by_steps, by_clock)] == [False, True]


def test_no_other_file_uses_these_names():
    source = Path(tam.__file__).parents[1]
    private = re.compile(
        r"_attn_implementation|\b_commit_hash|_prepare_cache_for|fit_loop|torch\._|ops\.aten|\._pytree"
    )
    users = {p.parent.name for p in source.rglob("*.py") if private.search(p.read_text("utf-8"))}
    assert users == {"internals"}


def test_a_package_is_imported_without_the_hubs_kernels(tmp_path, monkeypatch):
    source = (
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    )
    (tmp_path / "fetches_kernels.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", present := SimpleNamespace(get_kernel=print))
    import_without_hub_kernels("fetches_kernels")
    assert sys.modules.pop("fetches_kernels").get_kernel is None
    assert sys.modules["kernels"] is present
