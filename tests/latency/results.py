from rtaffinity.latency.formats import parse_in_steps


def parse_result(text):
    return next(filter(None, parse_in_steps(text)))
