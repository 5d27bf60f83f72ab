"""From run directories and tables of scores to statistics, figures and a page.

`score_tables` and `score_arrays` read outside scores, `naming` and `task_names` say which runs
belong together, and `sources` gathers them. `samples` arranges them, `statistics` and `analysis`
measure them, and `reports` joins those. `figures`, `exports`, `marl_eval` and `page` write the
result. `searches` and `search_figures` do the same for the directories of searches.
"""
