"""Several processes, on one machine or many, that train one experiment or search.

Process 0 is the leader: it alone decides when to log, evaluate and save, and it alone touches the
disk. The others are followers, which carry out its orders. `cluster` connects them, and `channels`
carries the orders.
"""
