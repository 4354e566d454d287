def right_colour(completions, colour, **_):
    """Give 1 if the answer is the colour of the shape in the row's image."""
    answers = (each[0]["content"].strip(" .").lower() for each in completions)
    return [float(answer == right) for answer, right in zip(answers, colour, strict=True)]
