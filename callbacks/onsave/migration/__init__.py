"""Opens the output folders of earlier releases. No other code knows their records.

`format_1` turns those records into today's, in memory. `folder` shows the result to a command that only reads, and
stores it for one that writes. `processes` finds what an earlier release may still be running.
"""
