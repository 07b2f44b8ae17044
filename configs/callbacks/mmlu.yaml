# A fifth of MMLU, from all 57 subjects: 2,850 questions. For a GPU.
class_path: eval.EvaluatorCallback
init_args:
  task: mmlu
  settings: {limit: 50}
  points: 5
