"""The live window. `session.py` holds the state and does not import pygame; `window.py` renders it."""
