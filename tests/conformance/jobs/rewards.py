def early_letters(completion_ids, **_):
    """High for completions made of a, b and c, and hardly ever the same for two of them."""
    return [sum(1 / (token - 5) for token in ids if token > 5) / len(ids) for ids in completion_ids]
