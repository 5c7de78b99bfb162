"""Products of different sizes in one step. Sizes are only ever data, so new ones cause no compile.

`filling` writes a roster, and `drawing` shares it among the threads by cost. For each piece of a product that
calls the row's `body`, which calls the row's `epilogue`. Each of those is compiled by itself, so dtypes and
post-ops add up instead of multiplying.
"""
