"""How a stretch of keys is scored. `registry.py` lists what each backend needs.

A backend is a module with `attend(stretch) -> Attended`: the output and the log-sum-exp of the
stretch's queries over its keys, with gradients through both. `chunked.py` is the reference.

A backend that is `fused` has `attend(problem, stretches) -> Tensor`, and merges them itself.
"""
