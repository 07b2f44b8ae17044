"""The flags of `mmlu`."""

from dataclasses import dataclass

from eval.core.settings import LocalPath, TaskSettings


@dataclass(kw_only=True)
class MMLUSettings(TaskSettings):
    """MMLU: four-way multiple choice in 57 subjects. Chance is 0.25.

    Args:
        subjects: Which subjects. None: all, or all that `data` holds.
        num_fewshot: Solved examples before each question.
        data: The original CSV folders, one test CSV, or a copy of cais/mmlu. None: the hub.
        chat_template: Ask through the model's chat template, with the shots as earlier turns.
        max_length: Longer prompts lose tokens from the left. None: what the model can read.
        batch_size: Questions per batch. None: by the device.
        verbose: Print each question, with the answer given and the right one.
        limit: The maximum number of questions from each subject.
    """

    subjects: list[str] | None = None
    num_fewshot: int = 5
    data: LocalPath | None = None
    chat_template: bool = False
    max_length: int | None = None
    batch_size: int | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("batch_size")
        self.check_counts("max_length", minimum=8)
        self.check_counts("num_fewshot", minimum=0)
