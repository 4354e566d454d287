def variety(completions, **_):
    return [len(set(str(completion))) / 50 for completion in completions]


def of_ids(completion_ids, **_):
    """This is the reward of G1 to G4, whose tokens are not words."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]
