"""The adapter for EnvPool.

`adapter` builds the `HostEnv`. `time_limits` corrects the tasks that misreport their time limit.
"""
