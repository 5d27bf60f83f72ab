"""What is made of evaluation episodes besides their returns, and policies from outside a run.

`trajectories` and `video` replay episodes. `standalone` evaluates a policy file, a random policy or
a hand-written one.
"""
