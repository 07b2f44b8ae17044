"""Run `train.py` as `python -m tam.training`, as experiments do to train on several devices."""

from tam.training.cli import main

if __name__ == "__main__":
    main()
