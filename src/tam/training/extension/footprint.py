"""Estimate the memory that a step of calibration needs."""

from tam.hosts.conversions import Conversions
from tam.training.extension.lessons import Lessons
from tam.training.memory import ADAM, Footprint, Sizes

QUESTION = 24  # tokens in a usual question with its answer


def footprint_of(
    planned: Conversions, lessons: Lessons, sizes: Sizes, head_width: int, validates: bool
) -> Footprint:
    """Return the estimate. A run that `validates` part of the way through holds a second text."""
    config, layers = planned[min(planned)], len(planned)
    trained = layers * sizes.width * (1 if config.sector_gate else head_width)
    # A text is kept as keys and values, and with sectors in 5 bits a number as well.
    text = lessons.length * layers * sizes.kv * (sizes.item + 5 / 8 * bool(config.sectors))
    tokens = min(lessons.passage, lessons.length) + QUESTION * lessons.questions
    near = ((config.collar or 0) + tokens) * sizes.kv * sizes.item
    far = lessons.length * sizes.kv * 4  # in float32, and in one layer at a time
    kept = near + tokens * (sizes.block_bytes() + 16 * sizes.width)
    step = layers * kept + 2 * far + 2 * sizes.logit_bytes(tokens)
    activations = text + max(step, text if validates else 0)
    return Footprint(sizes.parameters * sizes.item + 4 * trained, 2 * ADAM * trained, activations)
