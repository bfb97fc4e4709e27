"""The JSON Schema of a flat config file, generated from the declarations of fields and rules."""

from moeconf.config.catalog import OWNERS, declared
from moeconf.schema.fields import Schema, field_schema


def json_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "moeconf config",
        "type": "object",
        "required": [name for name in OWNERS if declared(name).required],
        "properties": {name: field_schema(declared(name)) for name in OWNERS},
    }
