"""Train: `python train.py fit --config configs/quickstart.yaml`."""

from tam.training.cli import main

if __name__ == "__main__":
    main()
