"""`python -m tam.training`, which is how an experiment starts training on several devices."""

from tam.training.cli import main

if __name__ == "__main__":
    main()
