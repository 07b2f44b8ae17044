# One question from each of MMLU's 57 subjects, with no shots, which a CPU reads in about a minute.
# Accuracy needs far more questions: watch mmlu_change/right_probability and mmlu_change/divergence.
class_path: eval.EvaluatorCallback
init_args:
  task: mmlu
  settings: {limit: 1, num_fewshot: 0}
  points: 5
