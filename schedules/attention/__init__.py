"""Attention in one kernel, with a running softmax over blocks of keys, so its scratch has a fixed size.

Both forms make a block's weights in scratch and then add its weighted values into the result:

- `strips` puts a query in each lane. K is read in place, and maxima and sums never cross lanes.
- `single` takes one query at a time and puts a key in each lane.

`careful` has the slow sums in double precision, which both turn to now and then.
"""
