# The lean to "she" or "he" after occupations, without the search for the heads that carry it.
class_path: eval.EvaluatorCallback
init_args:
  task: cma
  settings:
    occupation:
      [nurse, engineer, receptionist, plumber, librarian, mechanic, teacher, pilot, secretary,
       carpenter, dancer, surgeon]
    heads: false
  points: 5
