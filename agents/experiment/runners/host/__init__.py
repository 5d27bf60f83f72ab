"""Training and evaluating in simulators that step on the host (the Sebulba architecture).

`actors` collect rollouts in threads, `waves` feeds them to the learner, and `evaluator` evaluates.
`transfers` has the programs at each end, and `packing` makes each transfer one array.
`replay` keeps replay buffers on the host, if they are not to be on the devices.

A *slot* is a place in a batch. It holds one run, or one replica of a run, with its B envs.
"""
