"""`jit`: a function runs on stand-ins for its arrays, and guards say when that trace may be used again."""
