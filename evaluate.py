"""Evaluate: `python evaluate.py TASK --model MODEL`."""

from eval.cli import main

if __name__ == "__main__":
    main()
