"""From run directories and tables of scores to statistics, figures and a page.

`outside` reads users' tables, `atari` has published scores, `labels` names algorithms and tasks,
and `scores` joins them and decides which count. `analysis` applies `statistics` to them, `figures`
draws, and `write` makes the files. `api` does all that under `options`, and `searches` does the
like for searches.
"""
