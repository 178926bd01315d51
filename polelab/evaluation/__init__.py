"""Policy evaluation: rollouts, their metrics, and stress tests."""
