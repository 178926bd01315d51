"""Integration with Stable-Baselines3 (SB3): callbacks, and inspection of its models and envs."""
