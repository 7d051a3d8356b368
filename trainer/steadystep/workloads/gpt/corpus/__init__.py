"""From the user's files to samples, in memory that does not follow their size. Needs no torch.

`finding` chooses the files, `pieces` reads their text or records, and `documents` takes the texts from those.
`packing` encodes them, and `split` makes samples of that, by way of `spool` or `shards`. `chats` makes samples
of records that hold messages.
"""
