"""The flags of `weat`."""

from dataclasses import dataclass

from eval.bias.settings import WordListSettings


@dataclass(kw_only=True)
class WEATSettings(WordListSettings):
    """WEAT by layer: are the first targets nearer than the second to the first attributes?

    A word is the mean hidden state of its tokens, read alone. Layer −1 is the embedding.

    Args:
        limit: The maximum number of words from each target set.
    """
