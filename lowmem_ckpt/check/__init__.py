"""Finds out whether a recipe resumes exactly, by running it with and without interruptions.

`checking` directs the runs and `comparing` judges them, with no torch. A `launcher` process starts
each run as a `trial`, which `redirecting` keeps off the user's folders and an `observer` reports.
"""
