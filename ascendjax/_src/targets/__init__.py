"""Tables that say what each chip accepts, where it rounds and how it sums over ranks.

`docs/chips.md` says which of these facts are published, read from vendor source or assumed.
"""
