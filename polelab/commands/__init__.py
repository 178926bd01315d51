"""The commands of `python -m polelab`, one module each."""
