"""The figures of reports. Call their functions inside `plots.context`.

`style` has each series' label and look, and `panels` the parts that figures share. `runs`, `sweeps`
and `searches` draw.
"""
