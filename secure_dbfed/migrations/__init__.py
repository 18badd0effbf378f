"""The one place that knows what earlier releases stored.

A step is a pure function from the content of one format version to that of the next. A `Document`
names its steps in `upgrades`, and `storage.upgraded` applies them as the file is read. A version
without a step only lacks fields that have defaults. The arrays of a safetensors file are in the
content under "arrays". A step raises ValueError if it finds damage. Files are never rewritten here.
"""
