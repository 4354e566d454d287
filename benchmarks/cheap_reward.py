def variety(completions, **_):
    return [len(set(str(completion))) / 50 for completion in completions]
