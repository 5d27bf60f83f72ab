"""Pgx: `adapter` converts its games, and `opponents` has the players that agents meet."""
