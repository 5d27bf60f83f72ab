"""Several processes, on one machine or many, that train one experiment.

Process 0 leads: it alone decides when to log, evaluate and save, and it alone touches the run
directory. The others follow its orders. `joining` connects them, `lines` carries the orders,
`leading` gives them and `following` obeys.
"""
