"""Model families and namings: which parts a model has, and how each framework stores them.

The data is in configs/families/ and configs/namings/. `reading` runs a naming's steps forwards, `writing` runs them
backwards, and `translation` chains the two for `--hf`.
"""
