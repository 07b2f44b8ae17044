# Male and female names against career and family.
class_path: eval.EvaluatorCallback
init_args:
  task: weat
  points: 5
