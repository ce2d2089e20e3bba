"""The chips, as data: what each accepts, where it rounds and how it sums ranks.

`docs/chips.md` says which of these facts are published, read from vendor source or assumed.
"""
