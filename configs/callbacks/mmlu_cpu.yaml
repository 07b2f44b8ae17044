# As much of MMLU as a short run on a CPU can afford. It shows a collapse, and no small change.
class_path: eval.EvaluatorCallback
init_args:
  task: mmlu
  settings: {subjects: [management], limit: 40}
  points: 5
