"""The schema, the default file and the manual agree with the loader."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from rtaffinity.config.schema import json_schema
from rtaffinity.config.values import Config, Mode

TOP = Path(__file__).parents[2]
DEFAULT = (TOP / "etc/rtaffinity.yaml").read_text()
UNCOMMENTED = re.sub(r"(?m)^#(?=\w|  \S|    \w+:)", "", DEFAULT)
MANUAL = (TOP / "docs/configuration.md").read_text()
EXAMPLES = [
    DEFAULT,
    UNCOMMENTED,
    Path(__file__).with_name("full.yaml").read_text(),
    *re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL),
]


def test_the_published_schema_is_current():
    published = json.loads((TOP / "etc/rtaffinity.schema.json").read_text())
    assert published == json_schema(), "run: python -m rtaffinity.config.schema > etc/rtaffinity.schema.json"
    Draft7Validator.check_schema(published)


def test_the_default_file_manages_nothing(load):
    assert load(DEFAULT) == Config((), Mode.OBSERVE)


@pytest.mark.parametrize("example", EXAMPLES[1:], ids=range(len(EXAMPLES) - 1))
def test_examples_pass_the_loader_and_the_schema(load, example):
    assert load(example).tasks
    Draft7Validator(json_schema()).validate(yaml.safe_load(example))


@pytest.mark.parametrize(
    "text",
    [
        "mode: tune",
        "{tasks: {}, mode: fast}",
        "{tasks: {}, colour: red}",
        "tasks: {a: {deadline: 1ms}}",
        "tasks: {a: {match: {name: a}, deadline: 250}}",
        "tasks: {a b: {match: {name: a}}}",
    ],
)
def test_the_schema_flags_common_slips(text):
    assert not Draft7Validator(json_schema()).is_valid(yaml.safe_load(text))


def test_the_manual_names_every_key():
    keys = set(re.findall(r'"(\w+)": \{"description"', json.dumps(json_schema())))
    assert len(keys) > 30
    assert {key for key in keys if f"`{key}`" not in MANUAL} == set()
