"""All that a function can read: its arguments, globals and closure, and whatever those lead to.

Each thing is read and guarded on the call's route as it is found, but for the values of arrays and numbers,
which may yet become inputs. Objects are guarded by their type and contents, so a route keeps none of them
alive, and also serves others like them.
"""
