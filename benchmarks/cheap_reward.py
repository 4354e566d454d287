def variety(completions: list[str], **_: object) -> list[float]:
    return [len(set(text)) / 50 for text in completions]
