"""Measures the speed and memory of every feature against its stock equivalent.

rl_env/bin/python benchmarks/speed.py [GROUP ...]

Columns: the workload, polelab's result, the baseline's, the ratio, a note. Run it on an idle machine.
"""

from harness import run_groups  # imported first, since it adds the lab to sys.path

# isort: split

import commands
import training

GROUPS = frozendict(
    slide=training.benchmark_slide,
    reward=training.benchmark_reward,
    hybrid=training.benchmark_hybrid,
    small=training.benchmark_small_networks,
    large=training.benchmark_large_networks,
    swing_up=training.benchmark_swing_up,
    robust=training.benchmark_robust,
    testing=training.benchmark_testing,
    peers=training.benchmark_peers,
    script=commands.benchmark_script,
    edits=commands.benchmark_edits,
    ppo=commands.benchmark_ppo,
    comparison=commands.benchmark_comparison,
    memory=commands.benchmark_comparison_memory,
    search=commands.benchmark_search,
    shortcuts=commands.benchmark_private_apis,
    statistics=commands.benchmark_statistics,
    tools=commands.benchmark_commands,
    list=commands.benchmark_list,
    assignment=commands.benchmark_assignment,
    scale=commands.benchmark_long_run,
    interrupt=commands.benchmark_interrupt,
    window=commands.benchmark_window,
)

if __name__ == "__main__":
    run_groups(GROUPS)
