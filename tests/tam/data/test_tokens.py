"""Text in pieces has the tokens of the whole, and every window has the tokenizer's opening."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

import tiny
from eval import evaluator
from tam.data import tokens
from tam.training import TextData

TEXT = tiny.prose(2000).replace("ring", "café  ring\n\n", 40)


def with_dummy_prefix():
    """Like Llama 2's: it puts a space before every text, and has no pre-tokenizer."""
    bpe = Tokenizer(models.BPE())
    bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    bpe.train_from_iterator(
        TEXT.replace("\n", " \n ").split(" "), trainers.BpeTrainer(show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=bpe)


def set_up(path, tokenizer, **settings):
    data = TextData(str(path), **settings)
    module = SimpleNamespace(tokenizer=tokenizer)
    data.trainer = SimpleNamespace(lightning_module=module, global_rank=0, world_size=1)
    data.setup("fit")
    return data


@pytest.mark.parametrize("build", [tiny.tokenizer, tiny.bos_tokenizer, with_dummy_prefix])
def test_pieces_have_the_tokens_of_the_whole(build, monkeypatch):
    monkeypatch.setattr(tokens, "PIECE", 100)
    monkeypatch.setattr(tokens, "SEARCHED", 30)
    tokenizer, parts = build(), [TEXT[i : i + 777] for i in range(0, len(TEXT), 777)]
    pieces = list(tokens.encode_pieces(tokenizer, parts))
    assert max(len(piece.text) for piece in pieces) <= 130
    assert np.concatenate([piece.ids for piece in pieces]).tolist() == tokenizer(TEXT).input_ids


def test_text_with_no_place_to_cut_loses_nothing(monkeypatch):
    monkeypatch.setattr(tokens, "PIECE", 101)
    monkeypatch.setattr(tokens, "SEARCHED", 30)
    pieces = tokens.encode_pieces(tiny.tokenizer(), [text := "thering日本" * 200])
    assert tiny.tokenizer().decode(np.concatenate([piece.ids for piece in pieces])) == text


def test_perplexity_does_not_depend_on_the_pieces(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT)
    task, model = evaluator("perplexity", data=tmp_path / "a.txt", limit=9), tiny.model()
    whole = task.run(model, tiny.bos_tokenizer()).metrics
    monkeypatch.setattr(tokens, "PIECE", 100)
    assert task.run(model, tiny.bos_tokenizer()).metrics == whole


def test_a_corpus_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "PIECE", 2000)
    monkeypatch.setattr("tam.support.text.CHUNK", 2000)
    (tmp_path / "a.txt").write_text(TEXT.replace("\n", " ") * 190 + tiny.prose(6000, seed=9))
    tokenizer = tiny.tokenizer()
    tracemalloc.start()
    data = set_up(tmp_path / "a.txt", tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.training.nbytes / 2


def test_every_window_starts_with_bos_if_texts_do(text, mmlu):
    model, first = tiny.model(), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: first.extend(x[0][:, 0].tolist())
    )
    evaluator("perplexity", data=text, max_length=32, limit=4).run(model, tiny.bos_tokenizer())
    evaluator("mmlu", data=mmlu, max_length=16, limit=1).run(model, tiny.bos_tokenizer())
    data = set_up(text, tiny.bos_tokenizer(), seq_len=16)
    first += [*data.held_out[:, 0], *next(iter(data.train_dataloader()))["tokens"][:, 0].tolist()]
    assert len(first) > 12
    assert set(first) == {0}
    assert set_up(text, tiny.tokenizer(), seq_len=16).held_out[:, 0].all()
