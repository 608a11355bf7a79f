"""From paths to a series: which files are saves, what each holds, and in what order. Start at `series.py`.

Counters, values and times are the evidence. A name only proposes, and any doubt that matters becomes a question.
"""
