"""Attention past the length that a model was trained on.

A pretrained model knows only the offsets that it saw in training, so each query's keys are split:

    near   The local window, which is the last `collar` tokens at their true offsets. Also the
           attention sinks, which are the first `anchors` tokens of the text.
    far    All other keys. They are shown to the query at offsets that the model knows.

Near and far are attended separately and merged by log-sum-exp. Queries within the first
`exact_length` tokens need none of this, and attend as the base model does.

There are two ways to show the far keys:

    sparse.py        Block-sparse attention, for `sectors` above 0. A query reads only its top-k
                     blocks of keys. A sector is such a block. Blocks may also come from the older
                     part of a long window.
    selector.py      How those blocks are chosen, once for all layers.
    blocks.py        How they are stored, in 4 bits.

    grouped.py       Grouped positions, for `gear` above 1, as in Self-Extend. A query reads all far
                     keys, and `gear` consecutive tokens share one position.

Both use:

    calibration.py   A learned correction of the far scores, and which heads read far at all.
    cache.py         The bounded KV cache, which keeps only the keys that a later query can see.
    buffer.py        The growing tensor behind that cache.
"""
