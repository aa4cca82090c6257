"""Shows the records of `runs`: `status` step by step, and `curves` as a `terminal` table, a `spreadsheet` or a `page`.

An `overlay` holds the curves of one or more runs. `differences` compares two steps, and `answers` picks items to show.
"""
