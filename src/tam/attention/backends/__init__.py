"""The kernels that score a stretch of keys. `registry.py` lists what each of them needs.

A backend is a module with `attend(stretch) -> Attended`. It returns the output and the log-sum-exp
(LSE) of the stretch's queries over its keys, with gradients through both.

    chunked      Matmul and softmax. It is the reference, and the one to read.
    sdpa         The default, on the fused kernels behind PyTorch's SDPA.
    flash2       On FlashAttention-2.
    triton       On PyTorch's FlexAttention, which compiles to Triton.

`dispatch.py` calls them, and `first_use.py` checks a GPU backend against the reference.
"""
