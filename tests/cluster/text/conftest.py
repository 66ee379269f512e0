import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors


@pytest.fixture(scope="package")
def sentencepiece():
    """A tiny tokenizer of Llama 2's kind, as a `tokenizers.Tokenizer`."""
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "b")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=True)])
    return tokenizer
