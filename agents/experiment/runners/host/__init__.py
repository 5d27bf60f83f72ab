"""Training and evaluating in simulators that step on the host (the Sebulba architecture).

`actors` collect rollouts in threads, `host_waves` feeds them to the learner, and `playing`
evaluates. `wiring` compiles what they run, and `packing` makes each transfer one array.
"""
