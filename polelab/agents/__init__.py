"""The control methods, and the Policy classes that they produce."""
