"""Generation: from prompts' tokens to completions' tokens.

`Generator` is the interface. `PagedGenerator` is the fast engine, with continuous batching over a paged KV
cache. `SimpleGenerator` decodes closed batches, and serves every model and every kind of decoding.
`VllmGenerator` asks servers. No code outside this package knows which of them runs.
"""
