"""From run directories and tables of scores to statistics, figures and a page.

`sources` and `naming` gather scores, `samples` arranges them, `statistics` measures them, and
`reports` joins those. `figures`, `exports` and `page` write the result. `searches` and
`search_figures` do the same for the directories of searches.
"""
