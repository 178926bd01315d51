"""The compiled DQN. Start at `loop.py`, which follows the slide "DQN workflow".

Every module in this package requires Numba.
"""
