"""The adapter for gymnax, and for any env or wrapper that has its interface.

`adapter` builds the `Env`. `stepping` recovers final observations and true terminations, with the
help of `layers` (walking and copying wrappers) and `time_limits`. `rendering` makes videos.
"""
