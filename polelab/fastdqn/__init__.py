"""FastDQN: the DQN subclass, its eligibility checks, its engines and the compiled kernels."""
