"""The JSON Schema for editors: `python -m rtaffinity.config.schema > etc/rtaffinity.schema.json`."""

import json

from rtaffinity.config.keys import CONFIG
from rtaffinity.config.shapes import Schema


def json_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "rtaffinity configuration",
        **CONFIG.schema(),
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
